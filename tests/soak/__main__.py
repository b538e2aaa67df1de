"""Runs a seeded mix of calls and upheavals, and checks every answer and that nothing leaks."""

import argparse
import faulthandler
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.soak.levels import GAUGES
from tests.soak.soak import Soak

ROUNDS_A_LINE = 60
FAULTS_SHOWN = 5


def parse(arguments):
    parser = argparse.ArgumentParser(
        "python -m tests.soak", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the mix, though not how threads interleave")
    parser.add_argument("--seconds", type=float, default=1200, help="run for at least this long")
    parser.add_argument("--calls", type=int, default=10_000_000, help="make at least this many calls")
    parser.add_argument("--patience", type=float, default=60, help="the seconds after which a wait is a hang")
    return parser.parse_args(arguments)


def show_progress(soak):
    if soak.rounds % ROUNDS_A_LINE == 0:
        levels = ", ".join(f"{readings[-1]:,.0f} {name}" for name, readings in soak.levels.readings.items())
        print(f"{soak.seconds:5.0f} s {soak.calls:>11,} calls; {levels}", flush=True)


def show_summary(soak):
    ways, endings, upheavals = Counter(), Counter(), Counter()
    for (way, ending), count in soak.tally.items():
        (endings if way else upheavals)[ending] += count
        ways[way] += count
    del ways[None]
    print(f"{soak.calls:,} calls in {soak.seconds:.0f} s and {soak.rounds} rounds")
    for title, counts in {"Ways": ways, "Endings": endings, "Meanwhile": upheavals}.items():
        print(f"{title}: {', '.join(f'{name} {count:,}' for name, count in counts.most_common())}")
    for name in GAUGES if soak.rounds >= 4 else ():
        print(f"Median {name} by quarter: {', '.join(f'{level:,.0f}' for level in soak.levels.quarters(name))}")
    for fault in soak.faults[:FAULTS_SHOWN]:
        print(f"FAULT: {fault}")
    print("Failed" if soak.faults else "Passed", flush=True)


def main(arguments):
    options = parse(arguments)

    def after_round(soak):
        # For a hang that no Python code is left to report, such as one that holds the GIL.
        faulthandler.dump_traceback_later(3 * options.patience + 60, exit=True)
        show_progress(soak)

    faulthandler.enable()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        soak = Soak(options.seed, Path(folder), options.patience)
        soak.run(options.seconds, options.calls, after_round)
        show_summary(soak)
    return 1 if soak.faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
