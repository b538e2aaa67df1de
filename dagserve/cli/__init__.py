"""The `dagserve` command."""

import argparse
import sys
from collections.abc import Sequence

from dagserve.cli import model_files, serve
from dagserve.cli.printing import show
from dagserve.errors import Error


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dagserve", description="Serve models and pipelines, and explain, convert and encrypt model files."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve.add_command(commands)
    model_files.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    known, others = parser.parse_known_args(argv)
    arguments = vars(known)
    command, as_json = arguments.pop("command"), arguments.pop("json", False)
    flags = [each.partition("=")[0] for each in others if each.startswith("-")]  # A value might be a secret.
    if flags or (others and command is not serve.serve):
        parser.error(f"unrecognized arguments: {' '.join(flags or others)}")
    if others:  # Targets that came after a flag.
        arguments["targets"] = [*arguments.get("targets", ()), *others]
    try:
        if (result := command(**arguments)) is not None:
            show(result.to_json() if as_json else str(result))
    except Error as error:
        print(f"dagserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
