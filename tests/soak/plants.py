"""Faults put into dagserve on purpose. `python -m tests.soak.plants NAME [flags]` soaks with one in place."""

import itertools
import os
import sys
import threading

from dagserve.runtime.futures import CallFuture
from dagserve.runtime.life import Life
from tests.soak.__main__ import main

kept = []


def instead(owner, name, every=1):
    """Have the decorated function, which is also given the original method, stand in for it on some calls."""
    original, count = getattr(owner, name), itertools.count(1)

    def plant(faulty):
        setattr(owner, name, lambda *args: original(*args) if next(count) % every else faulty(original, *args))

    return plant


def leaks():
    @instead(CallFuture, "set_result")
    def keep_the_future(set_result, future, value):
        kept.append((future, b"." * 16000))
        set_result(future, value)

    @instead(Life, "close")
    def keep_a_thread_and_files(close, life, timeout):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        kept.append([b"." * 4_000_000, *(os.pipe() for _ in range(4))])  # A round may have no futures to keep.
        close(life, timeout)


def mix_up():
    first_answers = {}

    @instead(CallFuture, "set_result", every=1000)
    def give_an_earlier_answer(set_result, future, value):
        set_result(future, first_answers.setdefault(type(value), value))


def second_ending():
    @instead(CallFuture, "set_result", every=1000)
    def end_twice(set_result, future, value):
        set_result(future, value)
        set_result(future, value)


def lost_call():
    @instead(CallFuture, "set_result", every=1000)
    def forget(set_result, future, value):
        pass


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    sys.exit(main(sys.argv[2:]))
