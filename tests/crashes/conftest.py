import pytest

from tests.crashes.nursery import Nursery


@pytest.fixture(scope="session")
def nursery(tmp_path_factory):
    nursery = Nursery(tmp_path_factory.mktemp("reports"))
    yield nursery
    nursery.close()
