"""Keys and tokens, from a file or an environment variable.

A secret never comes from an argument, which other users can see. Nor is the argument that says where it is ever quoted,
in case that is the secret after all.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dagserve.backends.formats import decode_text
from dagserve.errors import Error
from dagserve.runtime.checks import check_token

KEY_VARIABLE = "DAGSERVE_KEY"
TOKEN_VARIABLE = "DAGSERVE_TOKEN"
_RAW_KEY_BYTES = 32
_LONGEST_SECRET = 8192


def read_key(key_file: str | Path | None = None, key_env: str | None = None) -> str | bytes:
    if key_file is None:
        return _from_variable("key", key_env, KEY_VARIABLE)
    content = _from_file("key", key_file)
    return content if len(content) == _RAW_KEY_BYTES else decode_text(content)


def take_key(arguments: dict[str, Any], read: Callable[..., str | bytes] = read_key) -> str | bytes | None:
    """Remove the arguments that say where the key is, and read it if there were any."""
    given = {name: arguments.pop(name) for name in ("key_file", "key_env") if name in arguments}
    return read(**given) if given else None


def take_token(arguments: dict[str, Any]) -> str | None:
    """The same for a token, whose usual variable counts whenever it is set."""
    file, variable = arguments.pop("token_file", None), arguments.pop("token_env", None)
    if file is None and variable is None and TOKEN_VARIABLE not in os.environ:
        return None
    text = _from_variable("token", variable, TOKEN_VARIABLE) if file is None else decode_text(_from_file("token", file))
    try:
        check_token(token := text.strip())
    except ValueError as cause:
        raise Error(f"the {'variable' if file is None else '--token-file'} must hold a token alone: {cause}") from None
    return token


def _from_variable(what: str, variable: str | None, usual: str) -> str:
    if secret := os.environ.get(usual if variable is None else variable):
        return secret
    if variable is None:
        raise Error(f"there is no {what} in {usual}; put it there, or give --{what}-file or --{what}-env")
    raise Error(f"there is no {what} in the variable that --{what}-env names")


def _from_file(what: str, path: str | Path) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(_LONGEST_SECRET + 1)
    except OSError as error:
        raise Error(f"cannot read the --{what}-file: {error.strerror}") from None
    if not 0 < len(content) <= _LONGEST_SECRET:
        raise Error(f"the --{what}-file is {f'too long to hold a {what}' if content else 'empty'}")
    return content
