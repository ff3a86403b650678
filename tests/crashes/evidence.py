"""What the files say after a crash, read without the library."""

import json
import sqlite3
from contextlib import closing

from tests.crashes.payroll import INVOICES, lines


def rows(folder):
    """Each event's hash and content, by stream and position."""
    query = (
        "SELECT name, e.seq, e.hash, body FROM counterfoil_events e JOIN counterfoil_streams ON id = stream"
    )
    # Read-only, so that closing it leaves the WAL as the crash left it.
    with closing(sqlite3.connect(f"{(folder / 'log' / 'runs.db').as_uri()}?mode=ro", uri=True)) as db:
        return {(name, seq): (hash.hex(), json.loads(body)) for name, seq, hash, body in db.execute(query)}


def events(folder, stream="run/payroll"):
    return [event for (name, _), (_, event) in sorted(rows(folder).items()) if name == stream]


def assert_every_effect_is_logged(folder):
    allowed = [f"payroll:{event['call']}" for event in events(folder) if event["type"] == "call.allowed"]
    effects = [key for _, key in lines(folder, "payments") + lines(folder, "filings")]
    assert all(effects.count(key) <= allowed.count(key) for key in effects)


def assert_sound(folder, run):
    """`run` is what `jobs.recover` returned."""
    assert (run["status"], run["denials"], run["replays"], run["verify"]) == ("completed", [], True, 0)
    written = [invoice for invoice, _ in lines(folder, "payments")]
    assert len(written) == len(set(written)), "a write was repeated"
    assert sorted(run["paid"] + run["unknown"]) == INVOICES
    assert set(run["paid"]) <= set(written), "a payment was reported and never made"
    keys = {tuple(line) for line in lines(folder, "filings")}
    assert sorted(invoice for invoice, _ in keys) == INVOICES[1:-1], "a retry had another idempotency key"
    assert_every_effect_is_logged(folder)
    stored = rows(folder)
    for stream, seq, hash in lines(folder, "acknowledged"):
        assert stored[stream, seq][0] == hash, "an acknowledged event was lost"
