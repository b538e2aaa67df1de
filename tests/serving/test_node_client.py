"""The example client, in another language and on another implementation of gRPC."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.typing import NDArray

EXAMPLE = Path(__file__).parents[2] / "examples" / "node_client"

pytestmark = pytest.mark.skipif(not (shutil.which("node") and shutil.which("npm")), reason="needs node and npm")


def describe(x: NDArray[np.float32], words: list[str], times: int):
    return {"scaled": x * times, "loud": [word.upper() for word in words], "any": x.any(), "big": 2**62 + times}


def test_the_node_client(serve, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("node_modules"))
    subprocess.run(
        ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"], cwd=tmp_path, check=True
    )
    server = serve(describe, grpc_port=0, token="s3cret")

    def run(token="s3cret", **inputs):
        command = ["node", tmp_path / "client.js", f"127.0.0.1:{server.grpc_port}", "describe", json.dumps(inputs)]
        return subprocess.run(command, env=os.environ | {"DAGSERVE_TOKEN": token}, capture_output=True, text=True)

    done = run(x=[[1, 2.5], [3, 4]], words=["né", ""], times=3)
    assert done.returncode == 0, done.stderr
    expected = {"scaled": [[3, 7.5], [9, 12]], "loud": ["NÉ", ""], "any": True, "big": str(2**62 + 3)}
    assert json.loads(done.stdout) == expected
    for failed, cause in [(run(x=[1]), "INVALID_ARGUMENT: missing input 'words'"), (run("wrong"), "UNAUTHENTICATED")]:
        assert (failed.returncode, cause in failed.stderr) == (1, True), failed.stderr
