"""`dagserve serve` as a real process, and the steps that it would serve."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
from types import SimpleNamespace
from unittest import mock

from dagserve.cli import main
from tests.checkout import ROOT
from tests.live.support import PATIENCE


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


@contextlib.contextmanager
def command(folder, *arguments, **environment):
    with subprocess.Popen(
        [sys.executable, "-m", "dagserve", "serve", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONSAFEPATH": "1"} | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def address(process):
    """Wait until it is ready, and give its ports."""
    line = process.stdout.readline()
    assert line.startswith("Serving on "), line + process.communicate(timeout=PATIENCE)[1]
    port, *grpc = map(int, re.findall(r":(\d+)", line))
    return SimpleNamespace(port=port, grpc_port=grpc[0] if grpc else None, line=line)


def end(process, signal=None):
    """The exit status, and the rest of what it printed and logged."""
    if signal is not None:
        process.send_signal(signal)
    printed, logged = process.stdout.read(), process.stderr.read()
    return process.wait(PATIENCE), printed, logged


def declared(*arguments):
    """The steps and the keywords that the command would give to `ds.serve`."""
    with mock.patch("dagserve.serving.api.serve", side_effect=KeyboardInterrupt) as serve:
        assert main(["serve", *map(str, arguments)]) == 0
    (steps,), keywords = serve.call_args
    return steps, keywords
