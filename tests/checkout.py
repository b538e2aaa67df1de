"""Where the tests are, and running a new Python there."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CORPUS = ROOT.parent / "shared" / "corpus"


def python(*arguments, cwd=ROOT, path=(), check=True, timeout=None, **variables):
    """Run a new Python that imports this checkout, with `variables` in its environment."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT]))} | variables
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done
