"""Makes the steps that `dagserve serve` serves, from its targets and its settings."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from dagserve.cli.config_file import Config
from dagserve.cli.credentials import read_key, take_key
from dagserve.cli.samples import read_sample
from dagserve.cli.settings import TARGET, Settings, merged, spelled
from dagserve.cli.targets import find_target
from dagserve.errors import Error
from dagserve.models.model import Model
from dagserve.runtime.batch import Batch
from dagserve.serving.repository.found import Found
from dagserve.steps.op import Op, as_step
from dagserve.steps.pipeline import Pipeline
from dagserve.steps.step import Options, Step

_APPLYING = {
    Model: set(TARGET),
    Op: {"batch", "batch_wait", "replicas", "device", "max_pending", "retries", "cache", "timeout"},
    Pipeline: {"threads", "max_pending", "timeout"},
    Step: {"timeout"},
}


def declare_steps(targets: Sequence[str], flags: Settings, config: Config) -> dict[str, Step[..., Any]]:
    """Nothing is loaded yet. Flags beat a model's table, which beats the top of the file, then a model's own folder."""
    found = _find_all(targets, config, flags.get("name", None if targets else config.settings.get("name")))
    unused = TARGET.keys() & {*flags, *config.settings}
    read_once = functools.cache(read_key)  # A key's file may be a pipe.
    steps = {}
    for name, each in found.items():
        own = {key: value for key, value in config.models.get(name, {}).items() if key != "target"}
        applying = _settings_for(each.source)
        if misplaced := own.keys() - applying:
            raise Error(f"{spelled(min(misplaced))} does not apply to {name!r}; set it where its parts are declared")
        unused -= applying
        layers = merged(each.settings, config.settings, own, flags)
        settings = {key: value for key, value in layers.items() if key in applying}
        if (secret := take_key(settings, read_once)) is not None:
            settings["key"] = secret
        try:
            steps[name] = _declare(each, settings)
        except (TypeError, ValueError) as cause:
            raise Error(f"cannot serve {name!r}: {cause}") from cause
    if unused:
        raise Error(f"{spelled(min(unused))} applies to none of {list(steps)}; set it where their parts are declared")
    return steps


def _find_all(targets: Sequence[str], config: Config, lone_name: str | None) -> dict[str, Found]:
    """Targets on the command line take the place of the file's list, and of a table's target of the same name."""
    texts, folder = (targets, Path()) if targets else (config.targets, config.folder)
    listed = [each for text in texts for each in find_target(text, folder)]
    if lone_name is not None:
        if len(listed) != 1:
            raise Error(f"a name is for one target, but there are {len(listed)}; write each as NAME=TARGET")
        listed = [attrs.evolve(listed[0], name=lone_name)]
    for name, table in config.models.items():
        is_listed = any(each.name == name for each in listed)
        if "target" in table and not (targets and is_listed):
            listed += find_target(table["target"], config.folder, name)
        elif not is_listed:
            raise Error(f"[models.{name}] needs a target, as the others give only {[each.name for each in listed]}")
    if not listed:
        raise Error("there is nothing to serve; give module:step, a model, a folder of models, or --config")
    found: dict[str, Found] = {}
    for each in listed:
        if found.setdefault(each.name, each) is not each:
            raise Error(f"two targets are named {each.name!r}; give each on its own, and one as NAME=TARGET")
    return found


def _settings_for(source: object) -> set[str]:
    if not isinstance(source, Step):
        return _APPLYING[Op if callable(source) else Model]
    inner = source.step if isinstance(source, Options) else source
    return next(names for kind, names in _APPLYING.items() if isinstance(inner, kind))


def _declare(found: Found, settings: Settings) -> Step[..., Any]:
    timeout = settings.pop("timeout", None)
    if callable(found.source):
        step = as_step(found.source)
        inner = step.step if isinstance(step, Options) else step
        if changes := _as_arguments(settings, getattr(getattr(inner, "settings", None), "batch", None)):
            if isinstance(inner, Pipeline) and "threads" in changes:
                changes["workers"] = changes.pop("threads")
            step = step.replace(**changes)
    else:
        step = Model(found.source, name=found.name, **_as_arguments(settings, None))
    return step if timeout is None else step.options(timeout)


def _as_arguments(settings: Settings, batch: Batch | None) -> dict[str, Any]:
    """`batch` is the one that the step has."""
    if "op_library" in settings:
        settings["op_libraries"] = settings.pop("op_library")
    if (paths := settings.get("warmup")) is not None:
        settings["warmup"] = [read_sample(path) for path in (paths if isinstance(paths, list) else [paths])]
    if "watch" in settings:
        settings["watch"] = settings["watch"] or False
    if "batch" in settings:
        rows = settings["batch"]
        batch = settings["batch"] = attrs.evolve(batch or Batch(rows), max_rows=rows) if rows else None
    if (wait := settings.pop("batch_wait", None)) is not None:
        if batch is not None:
            settings["batch"] = attrs.evolve(batch, wait=wait)
        elif "batch" not in settings:
            raise ValueError("batch-wait needs batch too")
    return settings
