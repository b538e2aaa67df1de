"""A copy of the checkout whose extension is built with every check on, and a `python` that can load it.

It is a whole copy so that the interpreters that tests start get the checked extension too.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig

from tests.checkout import ROOT

COPY = ROOT / "build" / f"sanitise-{sys.implementation.cache_tag}"
PYTHON = COPY / "python"
REPORTS = COPY / "reports"  # Files, since a test may hide or expect the failure of a process that it starts.

FOLDERS = ["dagserve", "dagserve_ext", "tests", "examples"]
FILES = ["setup.py", "pyproject.toml", "README.md"]

BUILD = "import setup; setup.main(boundscheck=True, nonecheck=True)"
SANITISERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
CFLAGS = f"{SANITISERS} -O0 -g1 -DCYTHON_USE_FREELISTS=0"  # A free list would hide a use after free.
COMPILER = os.environ.get("CC", sysconfig.get_config_var("CC")).split()
SWITCH_ODDS = 64
SWITCHING_CALLS = ["PyTuple_New", "PyList_New", "PyDict_New", "_Py_Dealloc"]

SITECUSTOMIZE = f"""import os, sys
sys.setswitchinterval(1e-6)
sys.executable = {str(PYTHON)!r}
os.environ.pop("LD_PRELOAD", None)  # It is for Python alone. With it, curl hangs.
"""


def make():
    """Files keep their times, so only what has changed is compiled again."""
    for folder in [*FOLDERS, REPORTS.name]:
        shutil.rmtree(COPY / folder, ignore_errors=True)
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, COPY / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__", ".*"))
    for file in FILES:
        shutil.copy2(ROOT / file, COPY)
    REPORTS.mkdir()
    command = [sys.executable, "-c", BUILD, "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=COPY, env=os.environ | {"CFLAGS": CFLAGS, "LDFLAGS": _switching_flags()}, check=True)
    _write_python()


def _switching_flags():
    flags = ["-c", "-fPIC", "-fvisibility=hidden", "-I", sysconfig.get_path("include")]
    subprocess.run([*COMPILER, *flags, "tests/sanitise/switching.c"], cwd=COPY, check=True)
    return " ".join(["switching.o", *(f"-Wl,--wrap={name}" for name in SWITCHING_CALLS)])


def _write_python():
    runtimes = [
        subprocess.check_output([*COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")  # Without the second, an engine's first C++ exception aborts.
    ]
    variables = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": f"log_path='{REPORTS}/address':detect_leaks=0:handle_abort=1:allocator_may_return_null=1",
        # Its message always goes to stderr. By aborting, it gets its stack into a file.
        "UBSAN_OPTIONS": f"log_path='{REPORTS}/behaviour':abort_on_error=1",
        "PYTHONMALLOC": "malloc",  # Python's own allocator would hide its objects from the sanitiser.
    }
    settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    settings += f" SWITCH_ODDS=${{SWITCH_ODDS:-{SWITCH_ODDS}}}"
    path = f'PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{shlex.quote(str(COPY))}'
    PYTHON.write_text(f'#!/bin/sh\n{settings} {path} exec {shlex.quote(sys.executable)} "$@"\n')
    PYTHON.chmod(0o755)
    (COPY / "sitecustomize.py").write_text(SITECUSTOMIZE)
