"""The JSON reader, against the standard library's."""

import json
import os
import random
import struct
from decimal import Decimal, localcontext

import numpy as np
import pytest

from dagserve.errors import InputError
from dagserve_ext.json_reader import read_json
from dagserve_ext.wire_arrays import from_json

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 3000))
LEAVES = [0, -1, 7, 255, 2**53, -(2**63), 10**30, 0.5, -0.0, 2.0, 1e-9, 1e39, float("nan"), float("-inf")]
OTHERS = [None, True, False, "", "a", 'é\n"\\\0', "😀", "\x7f", [], {}]


def random_number(rng):
    digits = "".join(rng.choices("0123456789", k=rng.randint(1, 24)))
    match rng.randrange(5):
        case 0:
            return repr(struct.unpack("d", struct.pack("Q", rng.getrandbits(63) % (2047 << 52)))[0])
        case 1:
            return repr(float(np.float32(rng.gauss(0, 10 ** rng.randint(-8, 8)))))
        case 2:
            return f"{rng.choice(['', '-'])}0.{'0' * rng.randrange(12)}{digits}"
        case 3:
            return (
                f"{int(digits)}{rng.choice(['.5', '.0', ''])}{rng.choice(['e', 'E+', 'e-', 'e-0'])}{rng.randrange(35)}"
            )
    with localcontext(prec=rng.choice([17, 18, 19, 19, 19, 40])):  # As near as can be to halfway between two floats.
        low = rng.uniform(0, 2 ** rng.randint(-20, 60))
        return f"{(Decimal(low) + Decimal(np.nextafter(low, np.inf))) / 2:.{rng.choice([1, 18, 19])}e}"


def test_numbers_are_rounded_exactly_as_float_does():
    rng = random.Random(0)
    texts = [random_number(rng) for _ in range(10 * ROUNDS)] + [
        f"{2**53 + 1}.0",
        f"{2**52}.5",
        f"{2**52 + 1}.5",
        "-0.0",
    ]
    found = read_json(f'{{"x": [{",".join(texts)}]}}'.encode(), ["x"])["x"]
    assert [text for text, value in zip(texts, found, strict=True) if value.hex() != float(text).hex()] == []


def random_value(rng, depth=3):
    if not depth or rng.random() < 0.2:
        return rng.choice(LEAVES + OTHERS)
    if rng.random() < 0.3:
        return {key: random_value(rng, depth - 1) for key in rng.sample(["x", "y", "é"], rng.randrange(3))}
    if rng.random() < 0.6:
        shape, choices = [rng.randint(1, 3) for _ in range(depth)], rng.sample(LEAVES, 2)
        return np.array(rng.choices(choices, k=int(np.prod(shape))), object).reshape(shape).tolist()
    return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]


def strictly(text):
    def pairs(items):
        found = dict(items)
        if len(found) < len(items):
            raise ValueError("a key comes twice")
        return found

    def finite(number):
        if np.isinf(float(number)):
            raise ValueError("too large")
        return float(number)

    value = json.loads(text.decode(), object_pairs_hook=pairs, parse_float=finite)
    json.dumps(value, ensure_ascii=False).encode()  # No lone surrogates.
    return value


def outcome(action):
    try:
        return repr(action())
    except ValueError as error:
        return InputError if isinstance(error, InputError) else ValueError


def test_it_accepts_and_refuses_what_the_standard_library_does():
    rng, refused = random.Random(1), 0
    for _ in range(3 * ROUNDS):
        text = json.dumps(random_value(rng), ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 0])).encode()
        for _ in range(rng.randrange(3)):
            at = rng.randint(0, len(text))
            text = (
                text[:at]
                + bytes(rng.choices(b'[]{},:"\\-+.eE019 \0\xff', k=rng.randrange(2)))
                + text[at + rng.randrange(2) :]
            )
        expected = outcome(lambda text=text: strictly(text))
        assert outcome(lambda text=text: read_json(np.frombuffer(text, "u1").copy().data)) == expected, text
        assert (outcome(lambda text=text: read_json(b'{"x":%s}' % text, ["x"])) is ValueError) == (
            outcome(lambda text=text: strictly(b'{"x":%s}' % text)) is ValueError
        )
        refused += expected is ValueError
    assert ROUNDS / 2 < refused < 2 * ROUNDS


@pytest.mark.parametrize("dtype", [None, "bool", "uint8", "int64", "uint64", "float16", "float32", "float64", "O"])
def test_arrays_give_the_same_tensors_as_lists(dtype):
    rng, dtype = random.Random(2), dtype and np.dtype(dtype)

    def tensor(text, keys):
        rows = [row["x"] for row in read_json(text, keys)]
        found = from_json("x", rows[0] if len(rows) == 1 else rows, dtype)
        return found.dtype, found.shape, found.tolist()

    for _ in range(ROUNDS // 5):
        first = random_value(rng, rng.randint(1, 2))
        rows = [first, *(rng.choice([first, random_value(rng, 1)]) for _ in range(rng.randrange(3)))]
        text = json.dumps([{"x": row} for row in rows]).encode()
        assert outcome(lambda text=text: tensor(text, ["x"])) == outcome(lambda text=text: tensor(text, [])), text
