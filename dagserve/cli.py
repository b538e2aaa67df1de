"""The `dagserve` command."""

import argparse
import os
import sys
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from dagserve.errors import Error
from dagserve.models.options import PRECISIONS

KEY_VARIABLE = "DAGSERVE_KEY"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    command, as_json = arguments.pop("command"), arguments.pop("json", False)
    try:
        result = command(**arguments)
        encoding = sys.stdout.encoding or "utf-8"
        text = result.to_json() if as_json else str(result)
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except Error as error:
        print(f"dagserve: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 0


def _inspect(**arguments: Any) -> Any:
    from dagserve.models.inspection.inspect import inspect

    given = {name: arguments.pop(name) for name in ("key_file", "key_env") if name in arguments}
    return inspect(key=_read_key(**given) if given else None, **arguments)


def _convert(shapes: Sequence[Any] = (), **arguments: Any) -> Any:
    from dagserve.models.conversion.convert import convert

    return convert(shapes=dict(shapes), **arguments)


def _encrypt(source: str, target: str, **key_arguments: str) -> str:
    from dagserve.models.sealing import encrypt

    return f"wrote {encrypt(source, target, _read_key(**key_arguments))}"


def _read_key(key_file: str | None = None, key_env: str = KEY_VARIABLE) -> str | bytes:
    """Never from an argument, which other users can see. Nor is an argument quoted, in case it is a key after all."""
    if key_file is None:
        if key := os.environ.get(key_env):
            return key
        raise Error(f"there is no key; give --key-file, or set {KEY_VARIABLE} or the variable that --key-env names")
    try:
        with open(key_file, "rb") as file:
            return file.read(1024)
    except OSError as error:
        raise Error(f"cannot read the --key-file: {error.strerror}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dagserve", description="Explain, convert and encrypt model files.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, function: Any, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        command.set_defaults(command=function)
        command.add_argument("source", help="a model's file or folder, or a checkpoint's prefix")
        command.add_argument("--json", action="store_true", help="print JSON")
        _add_file_arguments(command)
        return command

    inspect = add_command("inspect", _inspect, "show what a model holds, and the line that loads it")
    inspect.add_argument("--tensorboard", metavar="DIR", help="also write the TensorFlow graph for TensorBoard")
    inspect.add_argument("--version", metavar="NUMBER", help="the one to take from a folder of versions")
    _add_key_arguments(inspect)

    convert = add_command("convert", _convert, "write a model in another format, and check it against the source")
    convert.add_argument("target", help="ends in .pb (frozen), .pbtxt, .onnx, .tflite or .plan; none for a SavedModel")
    _add_graph_arguments(convert)
    convert.add_argument("--precision", choices=PRECISIONS, help="int8 needs --samples")
    convert.add_argument(
        "--samples",
        type=_read_sample,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="inputs to check with: each an .npz of arrays by input name, or an .npy for a lone input",
    )
    convert.add_argument(
        "--shape", type=_shape, action="append", dest="shapes", metavar="NAME=1,?,3", help="set an input's shape"
    )
    convert.add_argument("--max-rows", type=_count, metavar="N", help="the largest batch that a .plan is built for")
    convert.add_argument("--tolerance", type=_tolerance, help="the largest difference to accept")
    convert.add_argument("--overwrite", "--force", action="store_true", help="replace an existing target")

    summary = f"seal a model into one encrypted file; the key is by default that in {KEY_VARIABLE}"
    encrypt = commands.add_parser(
        "encrypt", help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    encrypt.set_defaults(command=_encrypt)
    encrypt.add_argument("source", help="a model's file or folder, or a checkpoint's prefix")
    encrypt.add_argument("target", help="the sealed file to write")
    _add_key_arguments(encrypt)
    return parser


def _add_file_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--tags", help="the graph of a SavedModel, such as serve,gpu")
    command.add_argument("--checkpoint", help="the weights for a graph that is not frozen")
    command.add_argument("--architecture", metavar="JSON", help="the network for a Keras file of weights only")
    command.add_argument("--trusted", action="store_true", help="let the file run its own Python code and write files")


def _add_key_arguments(command: argparse.ArgumentParser) -> None:
    either = command.add_mutually_exclusive_group()
    either.add_argument("--key-file", metavar="FILE", help="a file that holds a key from ds.generate_key()")
    either.add_argument("--key-env", metavar="NAME", help="an environment variable that holds it")


def _add_graph_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--signature", help="the signature to take")
    for side in ("inputs", "outputs"):
        command.add_argument(f"--{side}", nargs="+", action=_Names, metavar="NAME", help="each a NAME or ALIAS=NAME")
    command.add_argument("--op-library", action="append", dest="op_libraries", metavar="FILE", help="custom operations")


class _Names(argparse.Action):
    """Gathers names, apart or joined by commas, into `{alias: name}`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        pairs = (item.strip().rpartition("=") for value in values for item in value.split(",") if item.strip())
        names = {alias or name.removesuffix(":0"): name for alias, _, name in pairs}
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | names)


def _read_sample(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise argparse.ArgumentTypeError(f"{path} is not an .npy or .npz file of plain arrays: {error}") from error


def _shape(text: str) -> tuple[str, list[int | None]]:
    name, _, sizes = text.rpartition("=")
    axes = [size.strip() for size in sizes.split(",") if size.strip()]
    if not name or not all(size.isdecimal() or size in ("?", "-1", "None") for size in axes):
        raise argparse.ArgumentTypeError(f"{text!r} is not like image=1,224,224,3, with ? for a free axis")
    return name, [int(size) if size.isdecimal() else None for size in axes]


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 up")
    return int(text)


def _tolerance(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"{text} is not a number from 0 up")
    return float(text)
