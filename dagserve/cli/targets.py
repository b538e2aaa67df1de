"""What the targets of `dagserve serve` stand for: steps and models, by name."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import attrs

from dagserve.cli.importing import import_object
from dagserve.errors import Error
from dagserve.models.live.options import is_url
from dagserve.serving.repository.folders import find_models
from dagserve.serving.repository.found import Found, one_model

_NAMED = re.compile(r"([^=/\\:]+)=(.+)", re.DOTALL)
_OBJECT = re.compile(r"(.+\.py|\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")


def find_target(text: str, folder: Path, name: str | None = None) -> list[Found]:
    """`text` may begin with `name=`. A path that exists is taken as it is, whatever it looks like."""
    if name is None and (named := _NAMED.fullmatch(text)) and not os.path.exists(folder / text):
        name, text = named.groups()
    found = _find(text, folder)
    if name is None:
        return found
    if len(found) > 1:
        raise Error(f"the name {name!r} is for one model, but {text} holds {[each.name for each in found]}")
    return [attrs.evolve(found[0], name=name)]


def _find(text: str, folder: Path) -> list[Found]:
    if not text:
        raise Error("a target is empty")
    if is_url(text):
        return [one_model(text)]
    path = Path(os.path.abspath(folder / os.path.expanduser(text)))
    if not os.path.exists(path) and (reference := _OBJECT.fullmatch(text)):
        value = import_object(reference[1], reference[2], folder)
        steps = value if isinstance(value, Mapping) else {reference[2].rpartition(".")[2]: value}
        if not steps or not all(map(callable, steps.values())):
            raise Error(f"{text} is a {type(value).__name__}, not a step, a function or a dict of them")
        return [Found(name, step) for name, step in steps.items()]
    if path.suffix == ".py" or (not os.path.exists(path) and os.path.exists(f"{path}.py")):
        raise Error(f"say which step of {text} to serve, as in {text}:name")
    if not os.path.exists(path) and (module := _module_before_colon(path)):
        raise Error(f"a step is written module:name or file.py:name, as in {os.path.relpath(module, folder)}:name")
    if path.suffix == ".toml":
        raise Error(f"a file of settings goes after --config, as in --config {text}")
    return find_models(path)


def _module_before_colon(path: Path) -> Path | None:
    before, colon, _ = path.name.partition(":")
    module = path.parent / f"{before.removesuffix('.py')}.py"
    return module if colon and os.path.exists(module) else None
