"""python -m tests.simulator [--gates] [--seeds N | --seed N | --teeth]"""

import argparse
import sys
import time
from collections import Counter

from tests.simulator.checkers.naive import Violation
from tests.simulator.gates.mutations import GATE_MUTATIONS
from tests.simulator.gates.simulation import GateSimulation
from tests.simulator.mutations import MUTATIONS
from tests.simulator.simulation import Simulation


def sweep(simulation_class, seeds):
    seen, failures, began = Counter(), 0, time.process_time()
    for seed in seeds:
        try:
            seen += simulation_class(seed).run().seen
        except Violation as violation:
            failures += 1
            print(f"seed {seed}: {violation}", flush=True)
        except Exception as error:
            error.add_note(f"This was seed {seed}.")
            raise
    for situation, count in sorted(seen.items()):
        print(f"{count:>9,}  {situation}")
    print(f"{len(seeds):,} seeds, {failures} failed, {time.process_time() - began:.0f} s of CPU")
    return not failures


def tell(simulation):
    try:
        simulation.run()
        verdict = None
    except Violation as violation:
        verdict = violation
    finally:
        for fact in simulation.trace:
            details = dict(list(vars(fact).items())[5:])
            events, request = details.pop("events", ()), details.pop("request", None)
            if request:
                details |= {"turn": request.turn, "tools": [tool.name for tool in request.tools]}
            print(f"{fact.tick:>4} {fact.time:8.4f} {fact.process} {fact.kind} {details}")
            for event in events:
                print(f"{'':18}{event}")
    print(f"seed {simulation.seed}: {verdict or 'passed'}; digest {simulation.digest()}")
    return not verdict


def bite(mutations, seeds, words):
    caught, chosen = 0, [mutation for mutation in mutations if words in f"{mutation.checker} {mutation.name}"]
    for mutation in chosen:
        seed, violation = mutation.first_failure(seeds)
        caught += violation is not None
        outcome = f"seed {seed}" if violation else "NOT CAUGHT"
        print(f"{mutation.checker:<9} {mutation.name:<68} {outcome}", flush=True)
    print(f"{caught} of {len(chosen)} caught")
    return 0 < caught == len(chosen)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulator")
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run (1000)")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with (0)")
    parser.add_argument("--gates", action="store_true", help="simulate outside callers who use gates")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--seed", type=int, help="run this one seed, and print all that happens in it")
    mode.add_argument(
        "--teeth", nargs="?", const="", metavar="WORDS", help="try each mutation, or those with these words"
    )
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    simulation_class, mutations = (
        (GateSimulation, GATE_MUTATIONS) if options.gates else (Simulation, MUTATIONS)
    )
    if options.seed is not None:
        return tell(simulation_class(options.seed))
    return sweep(simulation_class, seeds) if options.teeth is None else bite(mutations, seeds, options.teeth)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
