"""What a step needs in order to pass for the function or method that it decorates."""

import ast
import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

import attrs

from dagserve.steps.step import Step

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


def without_partials(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def name_of(function: Callable[..., Any]) -> str:
    function = without_partials(function)
    name = getattr(function, "name", None) if isinstance(function, Step) else getattr(function, "__name__", None)
    return name or type(function).__name__


def declared_length(signature: inspect.Signature | None) -> int | None:
    """The length of a `tuple[...]` or named tuple return annotation. One given as text is read, not evaluated."""
    annotation = None if signature is None else signature.return_annotation
    if isinstance(annotation, str):
        try:
            tree = ast.parse(annotation, mode="eval").body
        except SyntaxError:
            return None
        if not isinstance(tree, ast.Subscript) or ast.unparse(tree.value).lower() not in ("tuple", "typing.tuple"):
            return None
        items = [ast.unparse(item) for item in (tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice])]
        return None if "..." in items else len(items)
    if typing.get_origin(annotation) is tuple:
        parts = typing.get_args(annotation)
        return None if ... in parts or not parts else len(parts)
    return len(annotation._fields) if isinstance(annotation, type) and hasattr(annotation, "_fields") else None


@attrs.frozen(eq=False)
class _Bound:
    """An instance's own step. A pickled or deep-copied instance binds a new one."""

    instance: Any = None
    step: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Bound, ()


@attrs.frozen(eq=False, slots=False, repr=False)
class Decorated(Step[P, R]):
    function: Callable[..., Any]
    name: str = attrs.field(validator=attrs.validators.instance_of(str))

    def _look_like_function(self) -> None:
        for attribute in ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
            if hasattr(self.function, attribute):
                vars(self)[attribute] = getattr(self.function, attribute)
        vars(self)["__wrapped__"] = self.function

    def _functions(self) -> list[Any]:
        return [self.function]

    def __set_name__(self, owner: type, name: str) -> None:
        # Only a method binds. A step that is merely kept on a class stays what it is.
        if inspect.isfunction(self.function) and self.function.__qualname__ == f"{owner.__qualname__}.{name}":
            vars(self)["_is_method"] = True

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Decorated[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Decorated[Q, R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or "_is_method" not in vars(self):
            return self
        if not hasattr(instance, "__dict__"):
            raise TypeError(f"{type(instance).__name__} needs a __dict__ to keep its step {self.name!r} in")
        key = f"_dagserve {vars(self)['__qualname__']}"
        kept = vars(instance).get(key)
        if kept is not None and kept.instance is instance:
            return kept.step
        bound = _Bound(instance, attrs.evolve(self, function=types.MethodType(self.function, instance)))
        if kept is not None:  # It came with a copy of another instance.
            vars(instance)[key] = bound
        return vars(instance).setdefault(key, bound).step
