"""Runs a converter in a child process.

The converters abort on some graphs, print pages of logs, change TensorFlow's global settings and hold many copies of
the weights. None of that may reach the program that asked for a model.
"""

import multiprocessing.spawn
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from dagserve.errors import ModelError

P = ParamSpec("P")
T = TypeVar("T")


def isolated(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a module-level function in a new process. However it fails there, the error here is a `ModelError`."""
    main = getattr(sys.modules["__main__"], "__spec__", None)
    if main is not None and main.name == __name__:  # This is such a process already.
        return function(*args, **kwargs)
    with tempfile.TemporaryDirectory(prefix="dagserve-") as scratch:
        child = subprocess.run(
            [multiprocessing.spawn.get_executable(), "-P", "-m", __name__],
            input=pickle.dumps((function, args, kwargs)),
            capture_output=True,
            check=False,
            env=os.environ
            | {
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                "TMPDIR": scratch,
                "CUDA_VISIBLE_DEVICES": "",
                "TF_CPP_MIN_LOG_LEVEL": "2",
            },
        )
    if child.returncode != 0:
        last_words = " ".join(child.stderr.decode(errors="replace").strip().splitlines()[-3:])
        raise ModelError(f"the child process crashed with exit status {child.returncode}: {last_words}")
    succeeded, outcome = pickle.loads(child.stdout)
    if not succeeded:
        raise ModelError(outcome)
    return outcome  # type: ignore[no-any-return]


def _serve() -> None:
    reply = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the converter prints must stay out of the reply.
    function, args, kwargs = pickle.load(sys.stdin.buffer)
    try:
        outcome = True, function(*args, **kwargs)
    except ModelError as error:
        outcome = False, str(error)
    except Exception as error:
        outcome = False, f"{type(error).__name__}: {str(error)[:2000]}"
    with reply:
        pickle.dump(outcome, reply)
    os._exit(0)  # TensorFlow takes most of a second to wind down.


if __name__ == "__main__":
    _serve()
