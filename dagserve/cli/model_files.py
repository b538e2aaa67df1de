"""`dagserve inspect`, `convert` and `encrypt`."""

import argparse
from collections.abc import Sequence
from typing import Any

from dagserve.cli.reading import KEY_VARIABLE, read_key, read_names, read_sample, take_key
from dagserve.models.options import PRECISIONS


def _inspect(**arguments: Any) -> Any:
    from dagserve.models.inspection.inspect import inspect

    return inspect(key=take_key(arguments), **arguments)


def _convert(shapes: Sequence[Any] = (), **arguments: Any) -> Any:
    from dagserve.models.conversion.convert import convert

    return convert(shapes=dict(shapes), key=take_key(arguments), **arguments)


def _encrypt(source: str, target: str, **key_arguments: str) -> str:
    from dagserve.models.storage.sealing import encrypt

    return f"wrote {encrypt(source, target, read_key(**key_arguments))}"


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def add_command(name: str, function: Any, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        command.set_defaults(command=function)
        command.add_argument("source", help="a model's file or folder, or a checkpoint's prefix")
        command.add_argument("--json", action="store_true", help="print JSON")
        command.add_argument("--version", metavar="NUMBER", help="the one to take from a folder of versions")
        _add_file_arguments(command)
        _add_key_arguments(command)
        return command

    inspect = add_command("inspect", _inspect, "show what a model holds, and the line that loads it")
    inspect.add_argument("--tensorboard", metavar="DIR", help="also write the TensorFlow graph for TensorBoard")

    convert = add_command("convert", _convert, "write a model in another format, and check it against the source")
    convert.add_argument("target", help="ends in .pb (frozen), .pbtxt, .onnx, .tflite or .plan; none for a SavedModel")
    _add_graph_arguments(convert)
    convert.add_argument("--precision", choices=PRECISIONS, help="int8 needs --samples")
    convert.add_argument(
        "--samples",
        type=read_sample,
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
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | read_names(",".join(values)))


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
