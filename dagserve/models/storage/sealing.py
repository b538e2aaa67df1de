"""Sealed models: a model's files as one encrypted and authenticated file. docs/encryption.md gives the format."""

import base64
import binascii
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from io import BufferedReader
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from dagserve.errors import ModelError, import_extra
from dagserve.models.options import PathLike, explained
from dagserve.models.storage import in_memory
from dagserve.models.storage.files import BLOCK_BYTES, FileSet, unpack
from dagserve.models.storage.locations import absolute, temporary_folder

Key: TypeAlias = str | bytes | Callable[[], str | bytes]

_MAGIC = b"DAGSEAL"
_FORMAT_VERSION = 1
_HEADER = _MAGIC + bytes([_FORMAT_VERSION])
_KEY_BYTES = 32
_STEP_BYTES = 2**20  # Decrypting holds the GIL, so it goes in short steps.
_SLACK_BYTES = 2**16  # A step may complete a chunk that began in the one before.


class KeyUnavailable(ModelError):
    """The user's function gave no key or a wrong one, and may give the right one later."""


def generate_key() -> str:
    """A new random key, as 44 characters that fit a file or an environment variable."""
    return base64.urlsafe_b64encode(os.urandom(_KEY_BYTES)).decode()


def encrypt(source: PathLike, target: PathLike, key: Key) -> Path:
    """Seal a model's file or folder into the one file `target`, for `Model(target, key=key)`.

    `target` appears whole or not at all. It may replace another sealed file, and nothing else.
    """
    model, path = absolute(source), absolute(target)
    with explained(f"cannot encrypt {model} to {path}"):
        files = FileSet.of(model)
        _require_sealable(files, path)
        encryptor = _cipher().Cobblestone256Encryptor(read_key(key), _HEADER)
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_folder(".dagserve-", path.parent) as staging:
            staged = staging / "sealed"
            with staged.open("wb") as file:
                file.write(_HEADER)
                files.pack(lambda block: file.write(encryptor.update(block)))
                file.write(encryptor.finalize())
                file.flush()
                os.fsync(file.fileno())
            staged.replace(path)
    return path


def _require_sealable(files: FileSet, target: Path) -> None:
    source = files.root / files.entry
    if not files.stamps:
        raise ModelError("the folder is empty" if source.is_dir() else "there is no such file or folder")
    if is_sealed(source):
        raise ModelError("it is sealed already")
    if target.resolve().is_relative_to(source.resolve()):
        raise ModelError("the target must lie outside the source")
    if os.path.lexists(target) and not is_sealed(target) and not (target.is_file() and not target.stat().st_size):
        raise ModelError("the target exists, and is not a sealed file; remove it yourself")


def is_sealed(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_MAGIC)) == _MAGIC
    return False


def read_key(key: Key) -> bytes:
    """The key's own bytes. No message ever quotes it."""
    failure = KeyUnavailable if callable(key) else ModelError
    if callable(key):
        try:
            key = key()
        except Exception as error:
            raise KeyUnavailable(f"the key= function raised {type(error).__name__}") from error
    if isinstance(key, bytes) and len(key) == _KEY_BYTES:
        return key
    text = key.encode(errors="replace") if isinstance(key, str) else key
    if isinstance(text, bytes) and re.fullmatch(rb"[\w+/-]{43}=", text.strip()):
        with contextlib.suppress(binascii.Error):
            return base64.urlsafe_b64decode(text.strip())
    raise failure("the key must be one from ds.generate_key(), or 32 random bytes; a password is not a key")


@contextlib.contextmanager
def unsealed(path: Path, key: Key) -> Iterator[Path]:
    """Give the model in a sealed file, once all of it is authenticated. On disk there are only links to memory."""
    with contextlib.ExitStack() as cleanup:
        links = cleanup.enter_context(temporary_folder())
        with path.open("rb") as file, ThreadPoolExecutor(1, "dagserve decrypting") as helper:
            model = unpack(
                _Plaintext(file, key, helper), links, functools.partial(in_memory.memory_file, cleanup=cleanup)
            )
        with in_memory.secret():
            yield model


def _cipher() -> ModuleType:
    return import_extra("cryptography.cobblestone", "encryption", ModelError)


class _Plaintext:
    """Reads a sealed file. What `read` gives is valid until the next call, and an end is an authentic end.

    Storing a block takes as long as decrypting one, so `helper` decrypts the next meanwhile. Blocks are long, as
    the thread that stores them has to wait for the GIL after each.
    """

    def __init__(self, file: BufferedReader, key: Key, helper: Executor) -> None:
        header = file.read(len(_HEADER))
        if header != _HEADER:
            raise ModelError(
                f"it is sealed in format {header[-1]}, and this dagserve reads only {_FORMAT_VERSION}; upgrade it"
                if len(header) == len(_HEADER)
                else "the sealed file is cut off"
            )
        decryptor = _cipher().Cobblestone256Decryptor(read_key(key), _HEADER)
        self._blocks = _decrypted(file, decryptor, KeyUnavailable if callable(key) else ModelError)
        self._helper: Executor | None = helper
        self._next = self._decrypt_next()
        self._ready = memoryview(b"")

    def read(self, size: int) -> memoryview:
        while not self._ready and (block := self._next.result()) is not None:
            self._ready, self._next = block, self._decrypt_next()
        block, self._ready = self._ready[:size], self._ready[size:]
        return block

    def _decrypt_next(self) -> Future[memoryview | None]:
        if self._helper is not None:
            try:
                return self._helper.submit(next, self._blocks, None)
            except RuntimeError:  # Executors take no work once the main thread has ended, though others may serve on.
                self._helper = None
        done: Future[memoryview | None] = Future()
        done.set_result(next(self._blocks, None))
        return done


def _decrypted(file: BufferedReader, decryptor: Any, wrong_key: type[ModelError]) -> Iterator[memoryview]:
    """Each block is valid until the one after the next is asked for."""
    from cryptography.exceptions import InvalidTag

    block = min(BLOCK_BYTES, os.fstat(file.fileno()).st_size)
    sealed = memoryview(bytearray(min(block, _STEP_BYTES)))
    buffers = itertools.cycle([memoryview(bytearray(block + _SLACK_BYTES)) for _ in range(2)])
    plain, filled = next(buffers), 0
    failure, doubt = wrong_key, "the key is wrong, or "
    try:
        while count := file.readinto(sealed):
            filled += decryptor.update_into(sealed[:count], plain[filled:])
            failure, doubt = ModelError, ""
            if filled + len(sealed) > block:
                yield plain[:filled]
                plain, filled = next(buffers), 0
        yield plain[:filled]
        yield memoryview(decryptor.finalize())
    except InvalidTag:
        raise failure(f"{doubt}the sealed file is damaged or cut off") from None
