"""What importing costs, and which layer may import which."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

import dagserve
import dagserve_ext
from dagserve.errors import import_extra
from tests.core.support import run_python

LAYERS = ["errors", "cuda", "backends", "graph", "runtime", "steps", "models", "observe", "serving", "testing", "cli"]
FRAMEWORKS = {"tensorflow", "keras", "torch", "onnxruntime", "tensorrt", "google", "networkx", "tqdm"}


def test_importing_and_declaring_start_no_thread_and_import_no_framework():
    source = """
import sys, threading
import dagserve as ds
step = ds.pipeline(lambda x: ds.op(abs, batch=4, pool=ds.Pool(2))(x)), ds.Model("absent", batch=4)
print(threading.active_count(), *{name.partition(".")[0] for name in sys.modules})
"""
    threads, *packages = run_python("-c", source).split()
    assert (threads, FRAMEWORKS & {*packages}) == ("1", set())


def test_every_public_name_imports_without_any_extra():
    source = """
import sys
before = set(sys.modules)
from dagserve import *
print(*{name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names)
"""
    packages = {name for name in run_python("-c", source).split() if not name.lower().startswith(("_", "cython"))}
    assert packages <= {"dagserve", "dagserve_ext", "numpy", "attr", "attrs", "cloudpickle"}


def test_a_missing_extra_is_named():
    with pytest.raises(dagserve.Error, match=r"dagserve\[engine\]"):
        import_extra("a_package_that_is_absent", "engine")


def test_the_extra_that_is_named_is_the_only_one_needed(tmp_path):
    source = """
import re, sys, zipfile
sys.modules.update(dict.fromkeys("fsspec h5py orjson pycuda tensorflow tensorrt tensorrt_rtx".split()))
import dagserve as ds

keras, graph = sys.argv[1] + "/net.keras", sys.argv[1] + "/graph.pbtxt"
with zipfile.ZipFile(keras, "w") as file:
    for name in "config.json", "metadata.json", "model.weights.h5":
        file.writestr(name, "{}")
with open(graph, "w") as file:
    file.write('node { name: "x" op: "Placeholder" }')
models = [ds.Model(keras), ds.Model(graph, backend="tensorrt"), ds.Model("s3://bucket/m"), ds.Model("file:///m")]
for step in *models, ds.Remote("http://127.0.0.1:1", "step"):
    try:
        step.start()
    except ds.Error as error:
        print(re.search(r"dagserve.(\\w+)]", str(error))[1])
"""
    assert run_python("-c", source, tmp_path).split() == ["keras", "tensorrt", "s3", "remote", "serve"]


def test_the_compiled_core_imports_nothing_from_the_package():
    folder = Path(dagserve_ext.__file__).parent
    sources = [path for path in folder.iterdir() if path.suffix in (".py", ".pyx", ".pxd", ".pyi")]
    upward = re.compile(r"^\s*(from|c?import)\s+dagserve\b", re.MULTILINE)
    assert len(sources) > 10
    assert [path.name for path in sources if upward.search(path.read_text())] == []


def layers_imported(source, package):
    """Also inside functions. A name from the top of the package, which imports every layer, counts as itself."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = ""
            if isinstance(node, ast.ImportFrom):
                prefix = importlib.util.resolve_name("." * node.level + (node.module or ""), package) + "."
            for alias in node.names:
                top, layer, *_ = f"{prefix}{alias.name}.".split(".")
                if top == "dagserve":
                    yield layer


def test_imports_are_found_in_every_form():
    source = "import os, dagserve.cli\nfrom ..steps.op import op\ndef late():\n    from dagserve import Model"
    assert list(layers_imported(source, "dagserve.graph")) == ["cli", "steps", "Model"]


def test_each_layer_imports_only_those_above_it():
    root = Path(dagserve.__file__).parent
    for path in root.rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        if parts[0] not in ("__init__", "__main__"):
            imported = set(layers_imported(path.read_text(), ".".join(["dagserve", *parts[:-1]])))
            assert imported <= set(LAYERS[: LAYERS.index(parts[0]) + 1]), path
