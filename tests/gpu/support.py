"""Kernels, ops and models for the GPU tests. All of it runs unchanged on the double and on a real GPU."""

import functools
import os
import textwrap

import numpy as np
import pytest

import dagserve as ds
from tests.checkout import python

REAL_GPU_VARIABLE = "DAGSERVE_TEST_GPU"
IS_REAL = bool(os.environ.get(REAL_GPU_VARIABLE))
only_double = pytest.mark.skipif(IS_REAL, reason="looks inside the double")

# It dawdles before it reads, so that on a real GPU too, work that does not wait for it overtakes it.
_SOURCE = """
__global__ void affine(const float *x, float *y, float scale, float shift, int count) {
    long long until = clock64() + 200000;
    while (clock64() < until) {}
    for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x)
        y[at] = x[at] * scale + shift;
}
"""


class Affine:
    """x * scale + shift."""

    def __init__(self, scale=1, shift=0, in_place=False):
        from pycuda.compiler import SourceModule

        self.kernel = SourceModule(_SOURCE).get_function("affine")
        self.numbers, self.in_place = (np.float32(scale), np.float32(shift)), in_place

    def __call__(self, x):
        return self.launch(x, x if self.in_place else ds.cuda.empty(x.shape), ds.cuda.stream())

    def launch(self, x, y, stream):
        self.kernel(x, y, *self.numbers, np.int32(x.size), block=(64, 1, 1), grid=(4, 1), stream=stream)
        return y


def affine(scale=1, shift=0, *, in_place=False, device="cuda:0", **settings):
    return ds.op(functools.partial(Affine, scale, shift, in_place), device=device, **settings)


def rows(count, width=3, start=0):
    return np.arange(start, start + count * width, dtype=np.float32).reshape(count, width)


def same(got, expected):
    assert type(got) is np.ndarray
    np.testing.assert_array_equal(got, expected, strict=True)


def write_onnx(path, graph, **weights):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    onnx.save(model, path)
    return path


SQUARE = """
    node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
           attr { key: "shape" value { shape { dim { size: -1 } dim { size: 3 } } } } }
    node { name: "y" op: "Square" input: "x" attr { key: "T" value { type: DT_FLOAT } } }"""
WEIGHTS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


def write_dense(path, weights=WEIGHTS):
    return write_onnx(path, "dense (float[n, 3] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=weights)


def run_program(program, gpu=not IS_REAL, **environment):
    """Run it in a process of its own, which has the double if `gpu` is true."""
    prelude = "import numpy as np, dagserve as ds\nfrom tests.gpu.support import *\n"
    prelude += "from tests.gpu import double; machine = double.install()\n" * gpu
    return python("-c", prelude + textwrap.dedent(program), **environment)
