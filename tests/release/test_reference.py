"""The event reference and the limits are those of the code."""

import re
from pathlib import Path

from counterfoil.orchestrator import Limits, Orchestrator  # noqa: F401 (importing it defines every event)
from counterfoil.orchestrator.events import Input
from counterfoil.orchestrator.log.codec import kinds

ROOT = Path(__file__).parents[2]


def test_every_event_is_listed_with_exactly_its_fields():
    manual = (ROOT / "docs/events.md").read_text()
    for kind in kinds():
        [listed] = re.findall(rf"\| `{kind.type}` \|([^|]*)\|", manual)
        fields = kind.model_fields.keys() - (Input.model_fields if issubclass(kind, Input) else ())
        assert set(re.findall(r"`(\w+)`", listed)) == fields, kind.type


def test_every_reason_is_listed():
    core = "".join(path.read_text() for path in (ROOT / "orchestrator/core").glob("*.py"))
    reasons = set(re.findall(r'(?:Refusal\(\s*|Unnamed\(|reason=|stop\(state, agent, )"(\w+)"', core))
    assert len(reasons) > 25
    assert reasons <= set(
        re.findall(r"`(\w+)`", (ROOT / "docs/events.md").read_text().partition("## Reasons")[2])
    )


def test_every_limit_is_listed():
    assert Limits.model_fields.keys() <= set(re.findall(r"`(\w+)`", (ROOT / "docs/runs.md").read_text()))
