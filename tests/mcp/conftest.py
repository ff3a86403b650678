import pytest

from tests.mcp.support import Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)
