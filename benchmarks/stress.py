"""Runs each stress case at its usual size and at ten times that: `python -m benchmarks.stress [CASE ...]`.

It prints the growth and the event loop's longest stall, and exits 1 if either is past its bound.
Each trial has a process of its own, so that one's garbage doesn't stall the next.
"""

import argparse
import asyncio
import gc
import pkgutil
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.stress_cases.harness import CASES, Trial

LONGEST_STALL_SECONDS = 0.1

for module in pkgutil.iter_modules([str(Path(__file__).with_name("stress_cases"))]):
    import_module(f"benchmarks.stress_cases.{module.name}")


def run_trial(name: str, factor: int, freeze: bool) -> Trial:
    if freeze:
        gc.freeze()
    with TemporaryDirectory() as folder:
        trial = Trial(factor, Path(folder))
        asyncio.run(CASES[name].work(trial))
    return trial


def run_case(name: str, freeze: bool) -> bool:
    """Print one case's figures, and give whether it kept its bounds."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        usual, large = (processes.submit(run_trial, name, factor, freeze).result() for factor in (1, 10))
    case, growth = CASES[name], large.seconds / usual.seconds
    stall = max(usual.stall_seconds, large.stall_seconds)
    kept = stall <= LONGEST_STALL_SECONDS and (case.most_growth is None or growth <= case.most_growth)
    bound = "" if case.most_growth is None else f" (at most {case.most_growth:g})"
    print(f"{name}: {case.size}{'' if kept else '  MISSED'}")
    print(f"  {usual.seconds:.3f} s, then {large.seconds:.3f} s: growth {growth:.2f}{bound}")
    print(f"  longest stall {stall * 1000:.0f} ms")
    for label, figure in usual.figures.items():
        print(f"  {label}: {figure:.4g}, then {large.figures[label]:.4g}")
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}")
    parser.add_argument(
        "--freeze", action="store_true", help="call gc.freeze() after the imports, as a server should"
    )
    options = parser.parse_args()
    names = options.cases or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}")
    collection_ms = 1000 * min(timeit.repeat(gc.collect, number=1, repeat=3))
    print(f"A full garbage collection of the imports alone takes {collection_ms:.0f} ms on this machine.")
    kept = [run_case(name, options.freeze) for name in names]
    sys.exit(0 if all(kept) else 1)


if __name__ == "__main__":
    main()
