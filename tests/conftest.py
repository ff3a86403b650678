import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def shared_data():
    """The public data sets that are kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the data sets in ../shared/data")
    return folder


def pytest_configure():
    """With every SDK imported, each full collection is slow. The suite has no need of so many."""
    gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("COUNTERFOIL_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"No test may skip in CI: {report.longrepr}"
    return report
