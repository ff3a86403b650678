import sys

import pytest


@pytest.fixture
def db(tmp_path, monkeypatch):
    """The log that commands read when they are given none, in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delenv("COUNTERFOIL_DB", raising=False)
    return tmp_path / "counterfoil.db"
