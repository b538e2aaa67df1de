"""What several commands read: secrets, samples and names.

A secret never comes from an argument, which other users can see. Nor is the argument that says where it is ever quoted,
in case that is the secret after all.
"""

import argparse
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from dagserve.backends.formats import decode_text
from dagserve.errors import Error

KEY_VARIABLE = "DAGSERVE_KEY"
TOKEN_VARIABLE = "DAGSERVE_TOKEN"
_LONGEST_SECRET = 8192


def read_key(key_file: str | Path | None = None, key_env: str = KEY_VARIABLE) -> str | bytes:
    return _read_secret("key", key_file, key_env)


def take_key(arguments: dict[str, Any]) -> str | bytes | None:
    """Remove the arguments that say where the key is, and read it if there were any."""
    given = {name: arguments.pop(name) for name in ("key_file", "key_env") if name in arguments}
    return read_key(**given) if given else None


def take_token(arguments: dict[str, Any]) -> str | None:
    """The same for a token, whose usual variable counts whenever it is set."""
    file, variable = arguments.pop("token_file", None), arguments.pop("token_env", None)
    if file is None and variable is None and TOKEN_VARIABLE not in os.environ:
        return None
    token = _read_secret("token", file, variable or TOKEN_VARIABLE)
    return (token if isinstance(token, str) else decode_text(token)).strip()


def _read_secret(what: str, path: str | Path | None, variable: str) -> str | bytes:
    if path is None:
        if secret := os.environ.get(variable):
            return secret
        raise Error(
            f"there is no {what}; give --{what}-file, or set DAGSERVE_{what.upper()} or the variable that "
            f"--{what}-env names"
        )
    try:
        with open(path, "rb") as file:
            content = file.read(_LONGEST_SECRET + 1)
    except OSError as error:
        raise Error(f"cannot read the --{what}-file: {error.strerror}") from None
    if len(content) > _LONGEST_SECRET:
        raise Error(f"the --{what}-file is too long to hold a {what}")
    return content


def read_sample(path: str | Path) -> Any:
    try:
        with open(path, "rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise argparse.ArgumentTypeError(f"{path} is not an .npy or .npz file of plain arrays: {error}") from error


def read_names(text: str) -> dict[str, str]:
    """Each NAME or ALIAS=NAME between commas, as `{alias: name}`."""
    pairs = (item.strip().rpartition("=") for item in text.split(",") if item.strip())
    return {alias or name.removesuffix(":0"): name for alias, _, name in pairs}
