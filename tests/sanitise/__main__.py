"""`python -m tests.sanitise [pytest's arguments]` runs the extension's tests with every check on."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.sanitise import checked_copy

TESTS = [
    "tests/core",
    "tests/steps",
    "tests/gpu",
    "tests/live/test_races.py",
    "tests/models/test_leaks.py",
    "tests/models/test_model_step.py",
    "tests/models/test_signature.py",
    "tests/models/test_tensorflow_running.py",
    "tests/observe/test_stats.py",
    "tests/observe/test_trace.py",
]


def main(arguments):
    copy = checked_copy.CHECKOUT / "build" / f"sanitise-{sys.implementation.cache_tag}"
    checked_copy.refresh(copy)
    checked_copy.build(copy)
    with tempfile.TemporaryDirectory() as reports:
        command = [sys.executable, "-m", "pytest", "-o", f"testpaths={' '.join(TESTS)}", *arguments]
        tests = subprocess.run(command, cwd=copy, env=checked_copy.environment(copy, reports), check=False)
        found = [report.read_text(errors="replace") for report in sorted(Path(reports).iterdir())]
    print(*found, f"Sanitiser reports: {len(found)}", sep="\n")
    return 1 if found or tests.returncode else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
