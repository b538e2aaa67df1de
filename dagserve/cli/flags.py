"""Settings as argparse's flags."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from dagserve.cli.kinds import SWITCH
from dagserve.cli.settings import SERVER, TARGET, advice_on, spelled


def add_flags(group: "argparse._ActionsContainer", *names: str) -> None:
    for name in names:
        flag, (kind, summary) = f"--{spelled(name)}", SERVER.get(name) or TARGET[name]
        if kind is SWITCH:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=summary)
        else:
            group.add_argument(flag, type=kind.from_flag, action=Gather, metavar=kind.metavar, help=summary)


class Gather(argparse.Action):
    """A flag that comes again adds to its list or table, or else replaces its value."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        for value in values if self.nargs else [values]:
            earlier = getattr(namespace, self.dest, None)
            if isinstance(earlier, list) and isinstance(value, list):
                value = earlier + value
            elif isinstance(earlier, dict):
                value = earlier | value
            setattr(namespace, self.dest, value)


def refuse_unknown(command: argparse.ArgumentParser, arguments: Sequence[str]) -> NoReturn:
    """Only the first flag's name is quoted, as anything else might be a secret."""
    flag = next((each.partition("=")[0] for each in arguments if each.startswith("-")), None)
    if flag is None:
        command.error(f"there are {len(arguments)} argument(s) too many")
    advice = advice_on(flag.lstrip("-"), re.findall(r"--([\w-]+)", command.format_help()), "--")
    command.error(f"there is no flag {flag}; {advice or 'see --help'}")
