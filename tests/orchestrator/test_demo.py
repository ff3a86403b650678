import subprocess
import sys


def test_the_demo_shows_what_each_hop_gave_up_two_different_denials_a_loan_and_the_replay(tmp_path):
    for _ in range(2):  # a second run finds the first one's database
        command = [sys.executable, "-m", "counterfoil.orchestrator.cli", "demo"]
        printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
        for phrase in (
            "scripted",
            "order_id exactly 1012",
            "scope: grant g2 does not hold settle_abnormal_water_order",
            "relation: user:ann is not viewer of order:2001",
            "an hour, user:bob reads order 1007",
            "withdrawn, user:bob does not read",
            "all identical",
        ):
            assert phrase in printed
        assert "555-01" not in printed
