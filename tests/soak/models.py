"""Real models in folders of versions. Each adds its version to its input, and its engine fails on a negative one."""

import contextlib
import shutil
from pathlib import Path

import attrs
import numpy as np
import onnx

import dagserve as ds
from tests.soak.subjects import Subject, is_poisoned

KEPT = 6  # Versions on disk.
SPACING = 1 << 20  # Between inputs, so that one call's answer is not another's from a later version.


def write_onnx(folder, version):
    text = f"""<ir_version: 8, opset_import: ["": 17]>
        adder (int64[N] x) => (int64[N] y) <int64[1] table = {{{version}}}, int64 zero = {{0}}> {{
            index = Min(x, zero)
            amount = Gather(table, index)
            y = Add(x, amount)
        }}"""
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")


def write_tensorflow(folder, version):
    def node(name, op, inputs="", types="T", more=""):
        attributes = "".join(f'attr {{ key: "{key}" value {{ type: DT_INT64 }} }} ' for key in types.split())
        return f'node {{ name: "{name}" op: "{op}" input: {inputs.split()} {attributes} {more} }}\n'

    def constant(name, value, shape=""):
        tensor = f"tensor {{ dtype: DT_INT64 tensor_shape {{ {shape} }} int64_val: {value} }}"
        return node(name, "Const", types="dtype", more=f'attr {{ key: "value" value {{ {tensor} }} }}')

    (folder / "graph.pbtxt").write_text(
        node("x", "Placeholder", types="dtype", more='attr { key: "shape" value { shape { dim { size: -1 } } } }')
        + constant("table", version, "dim { size: 1 }")
        + constant("zero", 0)
        + node("index", "Minimum", "x zero")
        + node("amount", "GatherV2", "table index zero", "Tparams Tindices Taxis")
        + node("y", "AddV2", "x amount")
    )


def write_broken(folder, version):
    (folder / "model.onnx").write_bytes(b"half a file")


@attrs.define(eq=False, kw_only=True)
class Versioned(Subject):
    """A call must see one version throughout, no older than was certain to be serving when it began."""

    model: ds.Model
    folder: Path
    write: object
    oldest: int = 0
    newest: int = 0

    def judge(self):
        oldest = self.oldest

        def is_right(number, answer):
            values = self.read(answer)
            is_whole = values == values[:1] * self.answer(number)
            return is_whole and len(values) > 0 and oldest <= values[0] - number * SPACING <= self.newest

        return is_right

    def is_own_error(self, number, error):
        return isinstance(error, ds.Error) and str(-number * SPACING) in str(error)

    def publish(self, write):
        staged = self.folder / ".staged"
        staged.mkdir(parents=True)
        write(staged, self.newest + 1)
        self.newest += 1
        staged.rename(self.folder / str(self.newest))
        for version in self.folder.iterdir():
            if int(version.name) <= min(self.newest - KEPT, self.oldest - 1):  # A run of rollbacks returns to `oldest`.
                shutil.rmtree(version)

    def change(self, rng):
        closes = self.closes
        try:
            assert self.oldest <= self.model.version <= self.newest  # This starts it, if no call has.
            self.publish(self.write)
            self.model.reload()
            match rng.choice(["reload", "reload", "rollback", "refusal"]):
                case "rollback":
                    self.model.rollback()
                    return "rollback"
                case "refusal":
                    self.publish(write_broken)
                    with contextlib.suppress(ds.ModelError):
                        self.model.reload()
                        raise AssertionError("a broken version was not refused")
                    return "refusal"
            self.oldest = self.newest
            return "reload"
        except (ds.Closed, ds.ModelError):  # A restart forgets what there was to roll back to.
            if closes == self.closes and closes % 2 == 0:
                raise


def rows(number):
    return np.array([number] * (number % 3) + [-number if is_poisoned(number) else number]) * SPACING


def versioned(folder, write, around=None, looks=1, **settings):
    model = ds.Model(folder, watch=0.05, **settings)
    subject = Versioned(
        around(model) if around else model,
        lambda number: looks * (1 + number % 3),
        rows,
        np.ndarray.tolist,
        model=model,
        folder=folder,
        write=write,
    )
    subject.publish(write)
    return subject


def twice(model):
    """The model as a node, and then from inside an op."""
    inner = ds.pipeline(lambda x: model(x))
    again = ds.op(lambda x, first: np.concatenate([first, inner(x)]))
    return ds.pipeline(lambda x: again(x, model(x)), name="twice")


def twice_in_a_batch(model):
    """The model as a node, and then from inside a batch, which must not join requests that saw different versions."""
    inner = ds.pipeline(lambda x: model(x))
    again, join = ds.op(lambda x: inner(x), batch=32), ds.op(np.concatenate)
    return ds.pipeline(lambda x: join([model(x), again(x)]), name="twice")


def onnx_model(folder):
    return versioned(folder, write_onnx, batch=32, replicas=2)


def tensorflow_model(folder):
    return versioned(folder, write_tensorflow, batch=ds.Batch(32, sizes=(4, 32)))


def cached_model_twice(folder):
    return versioned(folder, write_onnx, twice, looks=2, batch=32, cache=64)


def tensorflow_model_twice(folder):
    return versioned(folder, write_tensorflow, twice_in_a_batch, looks=2, replicas=2)


MODELS = [onnx_model, tensorflow_model, cached_model_twice, tensorflow_model_twice]
