"""Where .ci/install-integrations puts the real programs."""

import os
from pathlib import Path

import pytest

HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "counterfoil-tests"


def installed(folder, path):
    if not (HOME / folder / "installed").exists():
        pytest.skip(f"needs {Path(path).name}: run .ci/install-integrations")
    return str(HOME / folder / path)
