"""The `dagserve` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from dagserve.cli import model_files, serve
from dagserve.cli.credentials import KEY_VARIABLE
from dagserve.cli.flags import refuse_unknown
from dagserve.cli.printing import show
from dagserve.errors import Error

_COMMANDS = {
    "serve": (
        serve.serve,
        serve.add_arguments,
        "serve steps and models over the Open Inference Protocol and TensorFlow Serving's",
    ),
    "inspect": (
        model_files.inspect,
        model_files.add_inspect_arguments,
        "show what a model holds, and the line that loads it",
    ),
    "convert": (
        model_files.convert,
        model_files.add_convert_arguments,
        "write a model in another format, and check it against the source",
    ),
    "encrypt": (
        model_files.encrypt,
        model_files.add_encrypt_arguments,
        f"seal a model into one encrypted file; the key is by default that in {KEY_VARIABLE}",
    ),
}


def build_parser() -> argparse.ArgumentParser:
    """A flag that is not given is left out of the result, so that its default stays with whatever takes it."""
    style: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
    parser = argparse.ArgumentParser(
        "dagserve", description="Serve models and pipelines, and explain, convert and encrypt model files.", **style
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version of dagserve and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (run, add_arguments, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, **style)
        command.set_defaults(run=run, command=command)
        add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    known, others = build_parser().parse_known_args(argv)
    arguments = vars(known)
    run, command, as_json = arguments.pop("run"), arguments.pop("command"), arguments.pop("json", False)
    if others := [each for each in others if each != "--"]:
        if run is not serve.serve or any(each.startswith("-") for each in others):
            refuse_unknown(command, others)
        arguments["targets"] = [*arguments.get("targets", ()), *others]  # Those that came after a flag.
    try:
        if (result := run(**arguments)) is not None:
            show(result.to_json() if as_json else str(result))
    except Error as error:
        print(f"dagserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


class _ShowVersion(argparse.Action):
    """argparse's own action needs the version beforehand, and looking it up would slow every command's start."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        from importlib.metadata import distributions

        show(f"dagserve {next((each.version for each in distributions(name='dagserve')), '(not installed)')}")
        parser.exit()
