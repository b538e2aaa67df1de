"""`python -m tests.sanitise [pytest's arguments]` runs the extension's tests with every check on."""

import os
import subprocess
import sys

from tests.sanitise import checked_copy
from tests.sanitise.checked_copy import COPY, PYTHON, REPORTS

TESTS = [
    "tests/core",
    "tests/steps",
    "tests/gpu",
    "tests/live/test_races.py",
    *(f"tests/models/test_{name}.py" for name in ("leaks", "model_step", "signature", "tensorflow_running")),
    *(f"tests/observe/test_{name}.py" for name in ("stats", "trace")),
    *(f"tests/serving/test_{name}.py" for name in ("http", "json_*", "oip_*", "rpc_*", "served_*", "tfs_*", "values")),
]


def main(arguments):
    checked_copy.make()
    command = [PYTHON, "-m", "pytest", "--capture=sys", "-o", f"testpaths={' '.join(TESTS)}", *arguments]
    tests = subprocess.run(command, cwd=COPY, env=os.environ | {"PYTHONPATH": ""}, check=False)
    found = [report.read_text(errors="replace") for report in sorted(REPORTS.iterdir())]
    print(*found, f"Sanitiser reports: {len(found)}", sep="\n")
    return 1 if found or tests.returncode else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
