import subprocess
import sys

import pytest

DEMO = [sys.executable, "-m", "counterfoil.orchestrator.cli", "demo"]


def test_the_demo_shows_what_each_hop_gave_up_two_denials_a_held_call_a_loan_and_the_replay(tmp_path):
    for _ in range(2):  # a second run finds the first one's database
        printed = subprocess.run(DEMO, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        printed = " ".join(printed.split())
        for phrase in (
            "scripted",
            "order_id exactly 1012",
            "scope: grant g2 does not hold settle_abnormal_water_order",
            "relation: user:ann is not viewer of order:2001",
            "ran mail_water_order(order_id=1007, to=lee@home.example)",
            'held: to "eve@theirs.example" is not a known email: it first appeared in a result of get_water',
            "an hour, user:bob reads order 1007",
            "withdrawn, user:bob does not read",
            "all identical",
        ):
            assert phrase in printed
        assert printed.endswith("counterfoil console --db counterfoil.db")
        assert "555-01" not in printed
        assert printed.count("ran mail_water_order") == printed.count("held: ") == 1


@pytest.mark.long
def test_a_real_model_without_its_key_fails_the_demo_and_leaves_the_loan_true(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    done = subprocess.run([*DEMO, "--model", "openai:any"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "set OPENAI_API_KEY" in done.stderr
    assert "an hour, user:bob reads order 1007" in done.stdout
