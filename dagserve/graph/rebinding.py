"""Finding the names that a pipeline's body reads, so that it can run again when one is rebound."""

from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from dagserve.graph.bytecode import function_of, instructions_of
from dagserve_ext.bindings import Bindings


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _names(codes: list[CodeType], *operations: str) -> set[str]:
    return {each.argument for code in codes for each in instructions_of(code) if each.name in operations}


def watch_names(body: Callable[..., Any]) -> Callable[[], Bindings]:
    """Call before running `body`, and the result afterwards, for the bindings that the run depended on.

    They are the names that it reads, and those of the plain functions that it finds in its closure or its own module.
    """
    early: tuple[list[tuple[dict[str, Any], str]], list[CellType]] = [], []
    late: tuple[list[tuple[dict[str, Any], str]], list[CellType]] = [], []  # What the body itself rebinds.
    first = function_of(body)
    functions = [] if first is None else [first]
    for function in functions:
        codes = list(_nested(function.__code__))
        rebound = _names(codes, "STORE_GLOBAL", "STORE_DEREF")
        rebound_by_body = _names(codes[:1], "STORE_GLOBAL", "STORE_DEREF") if function is first else set()
        found = []
        for name in _names(codes, "LOAD_GLOBAL", "LOAD_NAME") - (rebound - rebound_by_body):
            (late if name in rebound else early)[0].append((function.__globals__, name))
            value = function.__globals__.get(name)
            if type(value) is FunctionType and value.__module__ == function.__module__:
                found.append(value)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name not in rebound or name in rebound_by_body:
                (late if name in rebound else early)[1].append(cell)
                found += [value for value in _contents(cell) if type(value) is FunctionType]
        functions += [value for value in dict.fromkeys(found) if value not in functions]
    before = Bindings(*early)
    return lambda: Bindings(*late, [before])


def _contents(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []
