"""`dagserve inspect`, `convert` and `encrypt`. Each imports what it needs only when it runs."""

import argparse
from collections.abc import Sequence
from typing import Any

from dagserve.cli.credentials import read_key, take_key
from dagserve.cli.flags import Gather, add_flags
from dagserve.cli.kinds import NAMES, PATH, TOLERANCE, WHOLE
from dagserve.cli.samples import read_sample
from dagserve.cli.settings import TARGET
from dagserve.errors import Error
from dagserve.models.options import PRECISIONS


def inspect(**arguments: Any) -> Any:
    from dagserve.models.inspection.inspect import inspect

    return inspect(key=take_key(arguments), **arguments)


def convert(shapes: Sequence[Any] = (), op_library: Sequence[str] = (), **arguments: Any) -> Any:
    from dagserve.models.conversion.convert import convert

    return convert(shapes=dict(shapes), op_libraries=op_library, key=take_key(arguments), **arguments)


def encrypt(source: str, target: str, **key_arguments: str) -> str:
    from dagserve.models.storage.sealing import encrypt

    return f"wrote {encrypt(source, target, read_key(**key_arguments))}"


def add_inspect_arguments(command: argparse.ArgumentParser) -> None:
    _add_source(command)
    _add_reading_flags(command)
    command.add_argument(
        "--tensorboard", type=PATH.from_flag, metavar="DIR", help="also write the TensorFlow graph for TensorBoard"
    )


def add_convert_arguments(command: argparse.ArgumentParser) -> None:
    _add_source(command)
    _add_target(command, "ends in .pb (frozen), .pbtxt, .onnx, .tflite or .plan; none for a SavedModel")
    _add_reading_flags(command)
    command.add_argument("--signature", help="the signature to take")
    for flag in ("--inputs", "--outputs"):
        command.add_argument(
            flag, type=NAMES.from_flag, nargs="+", action=Gather, metavar="NAME", help="each a NAME or ALIAS=NAME"
        )
    add_flags(command, "op_library", "max_rows")
    command.add_argument("--precision", choices=PRECISIONS, help="int8 needs --samples")
    command.add_argument(
        "--samples",
        type=_sample,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="inputs to check with: each an .npz of arrays by input name, or an .npy for a lone input",
    )
    command.add_argument(
        "--shape", type=_shape, action="append", dest="shapes", metavar="NAME=1,?,3", help="set an input's shape"
    )
    command.add_argument("--tolerance", type=TOLERANCE.from_flag, help="the largest difference to accept")
    command.add_argument("--overwrite", "--force", action="store_true", help="replace an existing target")


def add_encrypt_arguments(command: argparse.ArgumentParser) -> None:
    _add_source(command)
    _add_target(command, "the sealed file to write")


def _add_source(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", type=PATH.from_flag, help="a model's file or folder, or a checkpoint's prefix")
    add_flags(command.add_mutually_exclusive_group(), "key_file", "key_env")


def _add_target(command: argparse.ArgumentParser, summary: str) -> None:
    command.add_argument("target", type=PATH.from_flag, help=summary)


def _add_reading_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument(
        "--version", type=WHOLE.from_flag, metavar="N", help="the one to take from a folder of versions"
    )
    add_flags(command, "tags", "checkpoint", "architecture")
    command.add_argument("--trusted", action="store_true", help=TARGET["trusted"][1])


def _sample(path: str) -> Any:
    try:
        return read_sample(path)
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _shape(text: str) -> tuple[str, list[int | None]]:
    name, _, sizes = text.rpartition("=")
    axes = [size.strip() for size in sizes.split(",") if size.strip()]
    if not name or not all(size.isdecimal() or size in ("?", "-1", "None") for size in axes):
        raise argparse.ArgumentTypeError(f"{text!r} is not like image=1,224,224,3, with ? for a free axis")
    return name, [int(size) if size.isdecimal() else None for size in axes]
