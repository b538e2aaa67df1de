"""Binding arguments and shaping results, on predictors written in NumPy."""

import numpy as np
import pytest

from dagserve.backends.predictor import Predictor, TensorSpec
from dagserve.errors import Error, InputError
from dagserve_ext.predicting import PredictorCaller
from dagserve_ext.signature import Binder


def bound(value, dtype, shape=None):
    return Binder({"x": TensorSpec(dtype, shape)})(value)[0]


class Function(Predictor):
    def __init__(self, function, inputs=((None, 2),), outputs=(None,)):
        self.function = function
        self.inputs = {f"x{index}": TensorSpec("float32", shape) for index, shape in enumerate(inputs)}
        self.outputs = {f"y{index}": TensorSpec("float32", shape) for index, shape in enumerate(outputs)}

    def predict(self, *inputs):
        return self.function(*inputs)


def needing_rows(function):
    def checked(x, *others):
        if not len(x):
            raise InputError("no rows")
        return function(x, *others)

    return checked


NO_ROWS = np.zeros((0, 2), np.float32)
PAIR = Binder({"a": TensorSpec("int32"), "self": TensorSpec("float32")})


def test_arguments_go_by_name_or_as_a_dict_and_come_in_declared_order():
    for arrays in (PAIR(self=2, a=1), PAIR({"self": 2, "a": 1}), PAIR({"self": 2}, a=1)):
        assert [(array.shape, array.dtype, array.item()) for array in arrays] == [((), "int32", 1), ((), "float32", 2)]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {"a": 1}, "missing input 'self'.*takes 'a' .int32"),
        ((), {"a": 1, "b": 2}, "unknown input 'b', missing input 'self'"),
        (({"a": 1, "self": 2, 3: 4},), {}, "unknown input 3"),
        ((1, 2), {}, "by position"),
        (({"a": 1, "self": 2},), {"a": 1}, "'a' was given twice"),
    ],
)
def test_wrong_names_are_refused(args, kwargs, message):
    with pytest.raises(InputError, match=message):
        PAIR(*args, **kwargs)


def test_an_array_that_fits_is_passed_as_it_is():
    numbers, strings = np.ones((2, 3), np.float32), np.array([b"a"], object)
    numbers.flags.writeable = False
    assert bound(numbers, "float32", (None, 3)) is numbers
    assert bound(strings, object) is strings


@pytest.mark.parametrize(
    "value",
    [
        np.arange(12, dtype=np.float32).reshape(3, 4).T,
        np.arange(12, dtype=np.float64)[::-2],
        np.arange(4, dtype=">f4"),
        np.frombuffer(b"\0" + np.arange(4, dtype=np.float32).tobytes(), np.float32, offset=1),
        np.broadcast_to(np.float32(3), (2, 2)),
        np.ma.array([1.0, 2.0], np.float32),
        np.array([1, 2.5], object),
    ],
)
def test_any_layout_becomes_plain(value):
    array = bound(value, "float32")
    assert (type(array), array.dtype) == (np.ndarray, np.float32)
    assert array.flags.c_contiguous
    assert array.flags.aligned
    assert array.tolist() == value.tolist()


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([0.1, np.inf, np.nan, 1e-60], "float32"),
        ([1, 2**24], "float32"),
        ([0.0, 255.0], "uint8"),
        ([-128, 127], "int8"),
        ([2**63], "uint64"),
        ([True, False], "float16"),
        ([0, 1], "bool"),
        ([1, 2.5], "complex64"),
        (np.float32(1.5), "float64"),
        ([], "int32"),
    ],
)
def test_casts_that_keep_values(value, dtype):
    np.testing.assert_array_equal(bound(value, dtype), np.array(value, dtype), strict=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "int32"),
        ([1, 300], "uint8"),
        (np.int8(-1), "uint64"),
        (np.uint64(2**63), "int64"),
        (np.nan, "int64"),
        (2.0**63, "int64"),
        ([1.0, 2**53 + 1], "int64"),
        ([1e39], "float32"),
        ([70000.0], "float16"),
        ([70000], "float16"),
        (2**24 + 1, "float32"),
        (2**53 + 1, "float64"),
        (2**63 - 1, "float64"),
        (2**80, "int64"),
        (2, "bool"),
        (1j, "float32"),
        ("1", "float32"),
        (None, "float32"),
        ([1, None], "float32"),
        ([[1], [1, 2]], "float32"),
        (np.datetime64("2020"), "int64"),
        (np.timedelta64(1, "s"), "int64"),
        (np.zeros(1, "i4,i4"), "int32"),
        (np.ma.array([1, 2], mask=[0, 1]), "int64"),
        (1, object),
        (["a", None], object),
        ([["a"], ["a", "b"]], object),
        ("\ud800", object),
    ],
)
def test_casts_that_would_change_values_are_refused(value, dtype):
    with pytest.raises(InputError, match=r"input 'x' expects .* but got"):
        bound(value, dtype)


def test_narrow_types_are_cast_by_the_same_rules():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    assert bound([1.5, 0.1], ml_dtypes.bfloat16)[0] == 1.5
    assert bound([7, -8], ml_dtypes.int4).tolist() == [7, -8]
    assert bound(np.array([2], ml_dtypes.bfloat16), "int32").tolist() == [2]
    with np.errstate(all="raise"):
        assert np.isnan(bound(np.array([0x7F81], np.uint16).view(ml_dtypes.bfloat16), "float32"))
    for value, dtype in [(257, "bfloat16"), (1e39, "bfloat16"), (8, "int4"), (1000.0, "float8_e4m3fn")]:
        with pytest.raises(InputError):
            bound([value], getattr(ml_dtypes, dtype))


@pytest.mark.parametrize("shape", [(), (3,), (2, 4), (2, 3, 1)])
def test_a_wrong_shape_is_named_beside_the_right_one(shape):
    with pytest.raises(InputError) as refusal:
        bound(np.zeros(shape, np.float32), "float32", (None, 3))
    assert str(refusal.value) == f"input 'x' expects float32 of shape (None, 3), but got shape {shape}"


def test_an_empty_list_is_zero_rows():
    assert bound([], "float32", (None, 3)).shape == (0, 3)


@pytest.mark.parametrize("dtype", [None, "U", "T", object])
def test_text_becomes_bytes(dtype):
    text = [["é", "a\0b"]]
    assert bound(text if dtype is None else np.array(text, dtype), object).tolist() == [["é".encode(), b"a\0b"]]


def test_strings_keep_their_nuls_and_their_rank():
    assert bound([b"a\0", "b\0"], object).tolist() == [b"a\0", b"b\0"]
    assert bound(np.array([b"ab"]), object).tolist() == [b"ab"]
    for scalar in ("a\0", b"a\0", bytearray(b"a\0")):
        assert (bound(scalar, object).shape, bound(scalar, object).item()) == ((), b"a\0")


def test_one_output_is_an_array_and_several_a_dict():
    assert PredictorCaller(Function(lambda x: [x + 1]))(np.ones(1)) == 2
    assert PredictorCaller(Function(lambda x: [x, -x], outputs=[None, None]))(np.ones(1)) == {"y0": 1, "y1": -1}
    with pytest.raises(Error, match="gave 2 outputs"):
        PredictorCaller(Function(lambda x: [x, x]))(np.ones(1))


def test_zero_rows_reach_an_engine_that_has_an_answer_for_them():
    assert PredictorCaller(Function(lambda x: [np.array([len(x) + 7])]))(NO_ROWS).tolist() == [7]


def test_zero_rows_take_their_shape_from_made_up_rows():
    detect = needing_rows(lambda x: [np.tile(x, 3).astype(np.int8), np.arange(2)])
    outputs = PredictorCaller(Function(detect, outputs=[None, None]))(NO_ROWS)
    assert (outputs["y0"].shape, outputs["y0"].dtype, outputs["y1"].tolist()) == ((0, 6), np.int8, [0, 1])


def test_zero_rows_take_their_shape_from_the_specs_if_no_row_can_be_made_up():
    def picky(x):
        raise InputError("not an image")

    assert PredictorCaller(Function(picky, outputs=[(None, 5)]))(NO_ROWS).shape == (0, 5)


@pytest.mark.parametrize("declared", [(None, 6), (None, None), None])
def test_an_engines_wrong_shape_for_zero_rows_is_mended(declared):
    careless = Function(lambda x: [np.tile(x, 3) if len(x) else x], outputs=[declared])
    assert PredictorCaller(careless)(NO_ROWS).shape == (0, 6)
    assert PredictorCaller(Function(lambda x: [x @ x.T]))(NO_ROWS).shape == (0, 0)


def test_a_predictor_that_keeps_state_sees_no_made_up_rows():
    seen = []
    predictor = Function(lambda x: seen.append(len(x)) or [x])
    predictor.keeps_state = True
    assert (PredictorCaller(predictor)(NO_ROWS).shape, seen) == ((0, 2), [0])


def test_no_answer_is_invented_for_zero_rows():
    with pytest.raises(InputError, match="no rows"):
        PredictorCaller(Function(needing_rows(lambda x: [x.max(axis=0)])))(NO_ROWS)
    add = Function(needing_rows(lambda x, y: [x + y]), inputs=[(None, 2)] * 2, outputs=[(None, 2)])
    with pytest.raises(InputError, match="no rows"):
        PredictorCaller(add)(NO_ROWS, np.ones((3, 2), np.float32))


@pytest.mark.parametrize("form", [list, lambda items: np.array(items, object)])
def test_strings_for_numbers_are_refused_before_numpy_pads_them(form):
    with pytest.raises(InputError, match="but got strings"):
        Binder({"x": TensorSpec("float32")})(form([1.0, *[b""] * 10**5, b"x" * 10**7]))
