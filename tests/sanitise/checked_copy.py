"""A copy of the checkout whose extension is built with every check on, and the environment that runs it.

It is a whole copy so that the interpreters that tests start get the checked extension too.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
FOLDERS = ["dagserve", "dagserve_ext", "tests", "examples"]
FILES = ["setup.py", "pyproject.toml", "README.md"]

BUILD = "import setup; setup.main(boundscheck=True, nonecheck=True)"
SANITISERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
CFLAGS = f"{SANITISERS} -O0 -g1 -DCYTHON_USE_FREELISTS=0"  # A free list would hide a use after free.
SWITCH_OFTEN = "import sys\n\nsys.setswitchinterval(1e-6)\n"


def refresh(copy):
    """Files keep their times, so only what has changed is compiled again."""
    for folder in FOLDERS:
        shutil.rmtree(copy / folder, ignore_errors=True)
        shutil.copytree(CHECKOUT / folder, copy / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__", ".*"))
    for file in FILES:
        shutil.copy2(CHECKOUT / file, copy)
    (copy / "sitecustomize.py").write_text(SWITCH_OFTEN)


def build(copy):
    command = [sys.executable, "-c", BUILD, "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=copy, env=os.environ | {"CFLAGS": CFLAGS}, check=True)


def environment(copy, reports):
    """Reports go to files in `reports`, since a test may hide or expect the failure of a process that it starts."""
    compiler = os.environ.get("CC", sysconfig.get_config_var("CC")).split()
    runtimes = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")  # Without the second, an engine's first C++ exception aborts.
    ]
    return os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": f"log_path='{reports}/address':detect_leaks=0:allocator_may_return_null=1",
        "UBSAN_OPTIONS": f"log_path='{reports}/behaviour':print_stacktrace=1",
        "PYTHONMALLOC": "malloc",  # Python's own allocator would hide its objects from the sanitiser.
        "PYTHONPATH": str(copy),
    }
