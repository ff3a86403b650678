"""Here `serve` sends every run through Temporal."""

# ruff: noqa: F401
import pytest

from tests.orchestrator.test_conversations_together import (
    test_every_part_of_a_conversation_works_with_the_others,
    where,
)

pytestmark = [pytest.mark.anyio, pytest.mark.long]
