"""The face cascade of the example, beside the same logic as a plain loop over `Session.run`."""

import sys

from tests.benchmarks.face_cascade import contenders
from tests.benchmarks.harness import faster, per_call
from tests.checkout import CORPUS


def run():
    if not CORPUS.is_dir():
        print(f"The face cascade needs the model corpus in {CORPUS}.", file=sys.stderr)
        return
    with contenders(CORPUS) as (ours, plain):
        ours_time, plain_time = per_call(ours, plain, rounds=9)
    yield faster("Face cascade on 8 threads", ours_time, "plain loop", plain_time, 2)
