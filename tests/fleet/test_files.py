"""Tests of files, unchanged. Here `serve` sends every run through Temporal."""

# ruff: noqa: F401
import pytest

from tests.orchestrator.test_files import (
    test_a_file_survives_a_wait_for_an_approval_and_makes_no_target_known,
    test_files_reach_the_model_from_prompts_and_results_and_come_back_from_the_log,
)

pytestmark = [pytest.mark.anyio, pytest.mark.long]
