"""Running a pipeline's body on stand-in values, and recording the graph that it wires."""

import collections
import contextlib
import functools
import gc
import inspect
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import attrs
import numpy as np

from dagserve.errors import GraphError
from dagserve.graph import bytecode
from dagserve.graph.spec import Constant, Declared, GraphSpec, NodeSpec, Parameters, Place, Wiring
from dagserve.graph.values import Value
from dagserve_ext.caller import Caller, tracers
from dagserve_ext.nests import rebuild

_MAX_NESTING = 100
_MAX_SEARCHED = 2000  # Objects looked at in one constant, in search of a stand-in.
_NOT_SEARCHED = (type, ModuleType, Caller, FrameType)


def _unpack(value: Any, count: int) -> tuple[Any, ...]:
    items = tuple(itertools.islice(value, count + 1))
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, but got {len(items) if len(items) < count else 'more'}")
    return items


def _pack(empty: Any, *items: Any) -> Any:
    return rebuild(empty, list(items))


_SELECT = Wiring("value[key]", operator.getitem, selects=True)
_UNPACK = Wiring("unpacking", _unpack, selects=True)
_SLICE = Wiring("slice", slice)
_SAME = Wiring("constant", lambda value: value)
_COPY = Wiring("constant", np.copy)


def packer(like: Any) -> Wiring:
    """A node that builds a container of the same type, and with the same keys, from its arguments."""
    return Wiring(type(like).__name__, functools.partial(_pack, rebuild(like, [None] * len(like))))


@contextlib.contextmanager
def calls_go_to(tracer: "Tracer | None") -> Iterator[None]:
    """Have the steps that this thread calls add nodes to `tracer`, or with None, run."""
    thread = threading.get_ident()
    outer = tracers.pop(thread, None)
    try:
        if tracer is not None:
            tracer.outer, tracers[thread] = outer, tracer
        yield
    finally:
        tracers.pop(thread, None)
        if outer is not None:
            tracers[thread] = outer


def parameters_of(body: Callable[..., Any], place: Place) -> Parameters:
    parameters = list(inspect.signature(body).parameters.values())
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise place.mistake(
                f"a pipeline has fixed inputs, so it cannot take {parameter}",
                "Name each input, or take a list and use ds.each.",
            )
    return Parameters(
        names=tuple(parameter.name for parameter in parameters),
        positional=sum(parameter.kind != parameter.KEYWORD_ONLY for parameter in parameters),
        positional_only=sum(parameter.kind == parameter.POSITIONAL_ONLY for parameter in parameters),
        defaults={each.name: each.default for each in parameters if each.default is not each.empty},
    )


def trace(name: str, body: Callable[..., Any], place: Place) -> GraphSpec:
    """The graph that `body`, declared at `place`, wires."""
    tracer = Tracer(name, body, place, parameters_of(body, place))
    try:
        with calls_go_to(tracer):
            return tracer.run()
    finally:
        tracer.finish()


@attrs.define(eq=False)
class Tracer:
    name: str
    body: Callable[..., Any]
    declared_at: Place
    parameters: Parameters
    nodes: list[NodeSpec] = attrs.Factory(list)
    outer: "Tracer | None" = None
    refused: GraphError | None = None  # A mistake that stands even if the body catches it.
    _top: FrameType | None = None  # The frame that calls the body.
    _frames: dict[FrameType, None] = attrs.Factory(dict)  # The user's frames that called steps.
    _checked: set[Declared] = attrs.Factory(set)

    def run(self) -> GraphSpec:
        outer = self.outer
        while outer is not None:
            if outer.body is self.body:
                raise self.declared_at.mistake(*cycle_message(self.name))
            outer = outer.outer
        names, positional = self.parameters.names, self.parameters.positional
        inputs = [Value(self, slot, repr(name)) for slot, name in enumerate(names)]
        if function := bytecode.function_of(self.body):
            bytecode.check_none_tests(function.__code__, set(names))
        self._top = sys._getframe()
        result = self.body(*inputs[:positional], **dict(zip(names[positional:], inputs[positional:], strict=True)))
        if self.refused is not None:
            raise self.refused
        self._check_frames()
        output = self._wire(result, self.declared_at, is_result=True)
        if isinstance(output, Constant):
            output = self._add(_SAME, [output], (), self.declared_at, builds_result=True)
        length = len(result) if type(result) is not Value and isinstance(result, tuple | list) else None
        return GraphSpec(self.parameters, tuple(self.nodes), output, length)

    def _check_frames(self) -> None:
        for frame in self._frames:
            stand_ins = {name for name, value in frame.f_locals.items() if type(value) is Value}
            bytecode.check_none_tests(frame.f_code, stand_ins, parameters_known=False)

    def finish(self) -> None:
        self._top = self.outer = self.refused = None
        self._frames.clear()
        self._checked.clear()

    def is_in_body(self) -> bool:
        return tracers.get(threading.get_ident()) is self

    def mistake(self, problem: str, way_out: str) -> GraphError:
        """An error that points at the innermost line of the user's code."""
        frames = self._user_frames()
        body_file = getattr(getattr(bytecode.function_of(self.body), "__code__", None), "co_filename", None)
        frame = next((each for each in frames if each.f_code.co_filename == body_file), frames[0] if frames else None)
        place = self.declared_at if frame is None else Place.of(frame)
        return place.mistake(f"in pipeline {self.name!r}: {problem}", way_out)

    def add_call(self, step: Declared, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Value:
        frames = self._user_frames()
        for frame in frames:
            self._frames[frame] = None
            if frame.f_code.co_exceptiontable and bytecode.is_inside_try(frame):
                self.refused = Place.of(frame).mistake(
                    f"in pipeline {self.name!r}: {step.name!r} runs later, so this try statement would catch nothing",
                    "Use ds.fallback(step, backup), or catch the error inside the op.",
                )
        place = Place.of(frames[0]) if frames else self.declared_at
        if frames:
            bytecode.check_new_value(frames[0])
        if step not in self._checked and _holds_stand_in([each for each in step._functions() if _is_closure(each)]):
            raise place.mistake(
                f"in pipeline {self.name!r}: {step.name!r} closes over a stand-in", "Pass that value as an argument."
            )
        self._checked.add(step)
        arguments = [self._wire(argument, place) for argument in (*args, *kwargs.values())]
        return Value(self, self._add(step, arguments, tuple(kwargs), place), f"the result of {step.name!r}", step)

    def select(self, value: Value, key: Any) -> Value:
        place = self._place()
        slot = self._add(_SELECT, [self._wire(value, place), self._wire(key, place)], (), place)
        return Value(self, slot, f"a part of {value._ds_name}")

    def unpack(self, value: Value, count: int) -> Iterator[Value]:
        place = self._place()
        wanted = bytecode.unpack_count(self._user_frames()[0])
        if wanted not in (None, count):
            raise self.mistake(f"{value._ds_name} has {count} values, not {wanted}", f"Unpack {count} values.")
        slot = self._add(_UNPACK, [self._wire(value, place), Constant(count)], (), place)
        return iter([self.select(Value(self, slot, value._ds_name), index) for index in range(count)])

    def _place(self) -> Place:
        if not self.is_in_body():
            raise self.mistake("a stand-in was used outside its pipeline's body", "Pass it to ops as an argument.")
        frame = self._user_frames()[0]
        bytecode.check_new_value(frame)
        return Place.of(frame)

    def _user_frames(self) -> list[FrameType]:
        """From the innermost out to the body."""
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._top:
            if not frame.f_globals.get("__name__", "").startswith("dagserve."):
                frames.append(frame)
            frame = frame.f_back
        return frames

    def _add(
        self,
        step: Declared | Wiring,
        arguments: Sequence[int | Constant],
        keywords: tuple[str, ...],
        place: Place,
        builds_result: bool = False,
    ) -> int:
        self.nodes.append(NodeSpec(step.name, step, tuple(arguments), keywords, place, builds_result))
        return len(self.parameters.names) + len(self.nodes) - 1

    def _wire(self, value: Any, place: Place, is_result: bool = False, depth: int = 0) -> int | Constant:
        """The slot that will hold `value`, with nodes to build it if it is a nest. A result is built anew each call."""
        if type(value) is Value:
            if value._ds_tracer is not self:
                raise place.mistake(
                    f"in pipeline {self.name!r}: {value._ds_name} belongs to another pipeline's body",
                    "Pass it in as an argument.",
                )
            return value._ds_slot
        if is_result and isinstance(value, np.ndarray):
            return self._add(_COPY, [Constant(value)], (), place, builds_result=True)
        if not isinstance(value, tuple | list | dict | slice) or not (is_result or _holds_stand_in(value)):
            if _holds_stand_in(value):
                raise place.mistake(
                    f"in pipeline {self.name!r}: a stand-in is hidden inside a {type(value).__name__}",
                    "Only tuples, lists and dicts can hold one. Build other objects inside a @ds.op.",
                )
            return Constant(value)
        if depth > _MAX_NESTING:
            raise place.mistake(f"a value is nested over {_MAX_NESTING} deep, or holds itself", "Build it in a @ds.op.")
        if isinstance(value, slice):
            wiring, items = _SLICE, [value.start, value.stop, value.step]
        else:
            wiring, items = packer(value), list(value.values() if isinstance(value, dict) else value)
        return self._add(
            wiring, [self._wire(item, place, is_result, depth + 1) for item in items], (), place, is_result
        )


def cycle_message(name: str) -> tuple[str, str]:
    return f"{name!r} is part of itself, which is a cycle", "Call it from inside a @ds.op, which decides at run time."


def _is_closure(function: Any) -> bool:
    return isinstance(function, FunctionType | functools.partial)


def _holds_stand_in(value: Any) -> bool:
    """Searches nests in full, and other objects as far as is cheap."""
    pending, seen, budget = collections.deque([value]), set(), _MAX_SEARCHED
    while pending:
        item = pending.popleft()
        if type(item) is Value:
            return True
        if not gc.is_tracked(item) or id(item) in seen or issubclass(type(item), _NOT_SEARCHED):
            continue
        seen.add(id(item))
        if isinstance(item, tuple | list | dict) and budget > 0:
            pending += item.values() if isinstance(item, dict) else item
        elif isinstance(item, FunctionType):
            pending += (item.__closure__, item.__defaults__)
        elif (budget := budget - 1) > 0:
            pending += gc.get_referents(item)
    return False
