"""docs/reference.md lists exactly what is public."""

import argparse
import inspect
import re
import tomllib
from collections import defaultdict

import attrs
import numpy as np
import pytest

import dagserve as ds
from dagserve.cli import build_parser
from dagserve.models.live.options import LiveOptions
from dagserve.models.options import ModelOptions
from dagserve.observe.table import Stats
from dagserve.serving.limits import Limits
from dagserve.steps.op import OpSettings
from tests.checkout import ROOT

PAGE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
PUBLIC = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in {"ds": ds, "ds.testing": ds.testing, "ds.cuda": ds.cuda}.items()
    for name in module.__all__
}
CLASSES = {
    name.rpartition(".")[2]: each
    for name, each in PUBLIC.items()
    if inspect.isclass(each) and not issubclass(each, Exception)
} | {"StepStats": Stats}
BUILT_BY_USERS = {"Batch", "Experiment", "Graph", "Model", "Pool", "PrometheusCollector", "Remote", "TensorSpec"}
# Members that only other modules of dagserve use.
INTERNAL = {
    "Batch": {"limit"},
    "Event": {"lane", "poll", "wait"},
    "Experiment": {"steps"},
    "Model": {"settings", "load_options", "live_options"},
    "NodeStats": {"of"},
    "Predictor": {"on_device"},
    "Remote": {"settings", "target"},
    "StepStats": {"of"},
}


def section(title):
    return re.search(rf"^## {title}\n(.*?)(?=^## |\Z)", PAGE, re.DOTALL | re.MULTILINE)[1]


def code_in(text):
    return re.findall(r"`([^`\n]+)`", text)


def rows_in(text):
    return [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("| `")]


def split(code):
    """`f(x=1)` gives `f` and `x=1`, and `f` gives `f` and None."""
    name, bracket, arguments = code.partition("(")
    return name, arguments.removesuffix(")") if bracket else None


def listed_members():
    """They are written as `Class.member`, or as `.member` after their class."""
    members = defaultdict(dict)
    for first, *_ in rows_in(PAGE):
        for code in code_in(first):
            path, arguments = split(code)
            owner, _, name = path.rpartition(".")
            if path.startswith("."):
                owner = split(code_in(first)[0])[0].rpartition(".")[2]
            if owner[:1].isupper():
                members[owner][name] = arguments
    return members


def shape(function):
    """Its parameters, without annotations and `self`."""
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters if each.name != "self"]


def as_written(arguments):
    return shape(eval(f"lambda {arguments}: None", {"np": np}))


def keywords_of(*classes):
    fields = [field for each in classes for field in attrs.fields(each) if field.kw_only]
    return [(field.name, inspect.Parameter.KEYWORD_ONLY, field.default) for field in fields]


def keywords_in(text):
    written = [code for first, *_ in rows_in(text) for code in code_in(first) if re.match(r"\w+=", code)]
    return as_written(", ".join(["*", *written]))


def test_the_names_are_those_that_are_public():
    listed = {name[0] for code in code_in(PAGE) if (name := re.match(r"ds\.[\w.]+", code))}
    assert listed == PUBLIC.keys()


def test_arguments_and_defaults_are_as_declared():
    listed = dict(split(code) for code in code_in(PAGE) if re.fullmatch(r"ds\.[\w.]+\(.*\)", code))
    callables = {name for name, each in PUBLIC.items() if inspect.isfunction(each)}
    assert listed.keys() == callables | {f"ds.{name}" for name in BUILT_BY_USERS}
    for name, arguments in listed.items():
        declared = shape(PUBLIC[name])
        if name == "ds.op":
            declared[-1:] = keywords_of(OpSettings)
        assert as_written(arguments) == declared, name


def test_further_keywords_are_as_declared():
    load = {each for each in keywords_of(ModelOptions, LiveOptions) if each[0] != "url"}
    assert set(keywords_in(section("Loading a model"))) == load
    assert keywords_in(section("Serving")) == keywords_of(Limits)


def members_of(cls):
    names = {*dir(cls), *(name for base in cls.__mro__ for name in inspect.get_annotations(base))}
    return {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize("name", CLASSES)
def test_members_are_as_declared(name):
    cls, listed = CLASSES[name], listed_members()[name]
    inherited = [members_of(base) for base in (ds.Step, dict) if issubclass(cls, base) and cls is not base]
    arguments = [parameter for parameter, *_ in shape(cls)] if name in ("Batch", "Pool", "TensorSpec") else []
    assert listed.keys() == members_of(cls).difference(*inherited, arguments, INTERNAL.get(name, ()))
    for member, written in listed.items():
        if inspect.isroutine(method := getattr(cls, member, None)):
            assert written is not None and as_written(written) == shape(method), member
        else:
            assert written is None, member


def test_no_other_class_has_members_listed():
    assert listed_members().keys() <= CLASSES.keys()


def test_the_flags_are_those_of_each_command():
    [commands] = [each.choices for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction)]
    listed = defaultdict(set)
    for command, flags, _ in rows_in(section("Commands")):
        listed[code_in(command)[0].split()[1]].update(code_in(flags))
    assert listed == {name: each._option_string_actions.keys() - {"-h", "--help"} for name, each in commands.items()}


def test_the_variables_are_those_that_are_read():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "dagserve").rglob("*.py"))
    ours = re.compile(r"\bDAGSERVE_[A-Z_]+\b")
    assert set(ours.findall(section("Environment variables"))) == set(ours.findall(sources))


def test_the_extras_are_those_of_the_package():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    assert {name for first, *_ in rows_in(section("Extras")) for name in code_in(first)} == extras.keys()
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "dagserve").rglob("*.py")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    named = re.findall(r"dagserve\[([\w,-]+)\]", text) + re.findall(r'import_extra\([^,()]+, "([\w-]+)"', text)
    assert {name for names in named for name in names.split(",")} <= extras.keys()
