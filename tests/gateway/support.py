import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.models.programs import installed
from tests.servers import free_port

EXAMPLE = Path(__file__).parents[2] / "examples/gateway"


def with_node_22():
    """An environment in which `node` is the one that .ci/install-integrations installed."""
    folder = Path(installed("node", "bin/node")).parent
    return os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


@contextmanager
def serving(command, **options):
    """Gives the process once `counterfoil serve` has said that it listens, and stops it with SIGTERM."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            said = ""
            while "Serving http" not in said:
                line = process.stderr.readline()
                assert line, f"It ended before it served:\n{said}"
                said += line
            yield process
        finally:
            process.terminate()
            print(process.communicate()[1])


@contextmanager
def real_provider(folder, *endpoints):
    """The example's OpenID provider, which issues tokens for these endpoints. Gives its issuer."""
    script, issuer = shutil.copy(EXAMPLE / "provider.mjs", folder), f"http://127.0.0.1:{free_port()}"
    (folder / "node_modules").symlink_to(installed("gateway", "node_modules"))
    command = ["node", script, issuer, *endpoints]
    with subprocess.Popen(command, env=with_node_22(), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert issuer in process.stdout.readline()
            yield issuer
        finally:
            process.terminate()
