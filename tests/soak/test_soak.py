"""A short soak passes, and one with a planted fault says what the fault is."""

import re

import pytest

from tests.checkout import python
from tests.soak.models import cached_model_twice, rows

pytestmark = pytest.mark.timeout(300)


def soak(*arguments):
    done = python("-m", *arguments, check=False)
    return done.returncode, done.stdout + done.stderr


def test_a_short_soak_does_everything_and_finds_nothing():
    status, output = soak("tests.soak", "--seconds=12", "--calls=60000")
    assert status == 0, output
    done = "call, submit, acall, map, answered, poisoned, cancelled, timed out, overloaded, closed, restart, reload"
    assert [each for each in done.split(", ") if not re.search(rf"\b{each} [1-9]", output)] == []


def test_it_finds_leaks():
    status, output = soak("tests.soak.plants", "leaks", "--seconds=2", "--calls=70000", "--patience=3")
    assert status == 1
    for leak in ("Python blocks rose", "resident MB rose", "file descriptors rose", "threads outlived"):
        assert leak in output


@pytest.mark.parametrize(
    ("plant", "fault"),
    [
        ("mix_up", r"Fault: call \d+ ended with"),
        ("second_ending", "InvalidStateError"),
        ("lost_call", "a hang .* submit"),
    ],
)
def test_it_finds(plant, fault):
    status, output = soak("tests.soak.plants", plant, "--seconds=10", "--calls=0", "--patience=2")
    assert status == 1
    assert re.search(fault, output), output


def test_an_answer_needs_one_version_that_was_serving(tmp_path):
    subject = cached_model_twice(tmp_path)
    subject.oldest, subject.newest = 2, 3
    is_right = subject.judge()
    versions = [(2, 2), (3, 3), (2, 3), (1, 1), (4, 4)]
    assert [is_right(3, rows(3).repeat(2) + seen) for seen in versions] == [True, True, False, False, False]
    assert not is_right(3, rows(6).repeat(2) + 2)
