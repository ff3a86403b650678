"""What `verify` prints: its findings, or else how much it has proved."""

from counterfoil.orchestrator.audit.verify import Report
from counterfoil.orchestrator.cli.operating import count, line, say
from counterfoil.orchestrator.cli.output import print_json

OWN_KEYS = (
    "The keys came from the log itself, which proves less: whoever can edit it could have\n"
    "added a key and sealed it all again. Give --jwks with public keys kept elsewhere."
)
NO_CHECKPOINT = "Without --checkpoint, a deleted run or a rollback can go unseen."


def report(found: Report, *, outside_keys: bool, checkpoints: list[int], json: bool) -> None:
    problems = len(found.findings) + found.more
    if json:
        print_json(
            {
                "ok": not problems,
                "keys": "outside" if outside_keys else "log",
                "checkpoint": max(checkpoints, default=None),
                "streams": found.streams,
                "events": found.events,
                "problems": problems,
                "findings": [finding._asdict() for finding in found.findings],
            }
        )
        return
    for stream, seq, problem in found.findings:
        say(line(f"{stream}, event {seq}: {problem}."), "red")
    if found.more:
        say(f"… and {found.more:,} more.", "red")
    runs = count(found.streams["run"], "run")
    if erased := found.streams["erased"]:
        runs += f", {erased:,} more erased"
    checked = f"{count(found.events, 'event')} in {count(found.streams.total(), 'stream')} ({runs})"
    if problems:
        say(f"Not verified: {count(problems, 'problem')} among {checked}.", "bold red")
        return
    say(f"Verified {checked}.", "bold green")
    if checkpoints:
        say(f"Nothing that checkpoint {max(checkpoints)} saw is gone, but for sealed erasures.")
    if not outside_keys:
        say(OWN_KEYS, "yellow")
    if not checkpoints:
        say(NO_CHECKPOINT, "yellow")
