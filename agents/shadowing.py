"""With a checkout on `sys.path`, this folder is also `agents`, which is the name of the OpenAI Agents SDK."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def give_way() -> None:
    """Finish `import agents` with the package that this folder hides."""
    checkout = Path(__file__).resolve().parents[1]
    spec = PathFinder.find_spec("agents", [entry for entry in sys.path if Path(entry).resolve() != checkout])
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(
            f"`agents` is a folder of Counterfoil's checkout, {checkout}. Import it as `counterfoil.agents`. "
            'For the OpenAI Agents SDK, run: pip install ".[openai-agents]"',
            name="agents",
        )
    sys.modules["agents"] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
