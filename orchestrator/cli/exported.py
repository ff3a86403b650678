"""`counterfoil verify`, for an exported file."""

from rich.text import Text

from counterfoil.credentials import Keys
from counterfoil.orchestrator.audit.export import DamagedExport, read_export
from counterfoil.orchestrator.audit.timeline import count
from counterfoil.orchestrator.cli.output import print_json, print_lines, safe

OWN_KEYS = (
    "The key came from the file itself, which proves less: anyone can edit a file and sign it\n"
    "with a key of their own. Give --jwks with public keys kept elsewhere."
)


def verify_file(path: str, keys: Keys | None, *, json: bool) -> bool:
    basis = "outside" if keys else "file"
    try:
        found = read_export(path, keys)
    except DamagedExport as error:
        if json:
            print_json({"ok": False, "keys": basis, "problem": str(error)})
        else:
            print_lines([Text("Not verified: ", "bold red") + safe(error, width=2000)])
        return False
    run, head = found.recording.run_id, found.head
    if json:
        origin = {"key": found.key, "store": found.store, "run": run}
        print_json({"ok": True, "keys": basis, **origin, "events": head.seq, "hash": head.hash.hex()})
    else:
        signed = f"Verified {count(head.seq, 'event')} of run {run}, signed by key {found.key}."
        print_lines([safe(signed, "bold green", width=400), *([] if keys else [Text(OWN_KEYS, "yellow")])])
    return True
