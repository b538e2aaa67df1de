"""Keeps the plaintext of a sealed model off every disk while it loads."""

import contextlib
import contextvars
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from dagserve.errors import ModelError

_PREFIX = "dagserve-secret-"


def is_secret() -> bool:
    """Whether this thread is loading a sealed model, so that nothing made from it may be kept in a cache."""
    return _scratch.get() is not None


@contextlib.contextmanager
def secret() -> Iterator[None]:
    """In the block, whatever this thread makes with `tempfile` lies in memory, and is removed at the end."""
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(_redirect.installed())
        cleanup.callback(_scratch.reset, _scratch.set(_Scratch(cleanup)))
        yield


def memory_file(link: Path, cleanup: contextlib.ExitStack) -> BinaryIO:
    """A file without a name, which `link` leads to until `cleanup` closes it. It cannot outlive this process."""
    if not hasattr(os, "memfd_create"):
        raise ModelError("sealed models load only on Linux, where a file can exist in memory alone")
    descriptor = os.memfd_create("dagserve")
    cleanup.callback(os.close, descriptor)
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(Path("/proc/self").resolve() / "fd" / str(descriptor))  # By number, for child processes too.
    return open(descriptor, "wb", closefd=False)


class _Scratch:
    """A private folder in memory. Most models need none, so it is made on demand."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self._folder: str | None = None

    def folder(self) -> str:
        if self._folder is None:
            root = os.path.realpath(os.environ.get("DAGSERVE_MEMORY_DIR") or "/dev/shm")
            _require_in_memory(root)
            _remove_abandoned(root)
            # Named only once it is locked, so that no other process takes it for abandoned.
            unnamed = tempfile.mkdtemp(prefix=".", dir=root)
            self._cleanup.enter_context(_locked(unnamed))
            self._folder = os.path.join(root, _PREFIX + os.urandom(8).hex())
            os.rename(unnamed, self._folder)
            self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        return self._folder


def _require_in_memory(folder: str) -> None:
    mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text(errors="replace").splitlines()]
    kinds = {point: kind for point, kind in mounts if Path(folder).is_relative_to(point)}
    if not os.path.isdir(folder) or kinds.get(max(kinds, key=len, default="")) not in ("tmpfs", "ramfs"):
        raise ModelError(
            f"this sealed model needs a working folder in memory, which {folder} is not; "
            "set DAGSERVE_MEMORY_DIR to a folder on a tmpfs"
        )


@contextlib.contextmanager
def _locked(folder: str | Path) -> Iterator[None]:
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned(root: str) -> None:
    """A process that is killed as it loads leaves its folder, but not its lock."""
    for folder in Path(root).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(folder):
            shutil.rmtree(folder)


class _Redirect:
    """While any sealed model loads, makes `tempfile` give each thread its own folder.

    Keras unpacks archives with `tempfile`, and takes no argument that says where. Setting `tempfile.tempdir` would
    move the temporary files of every other thread too.
    """

    def __init__(self) -> None:
        self._users = 0
        self.reset_lock()

    def reset_lock(self) -> None:
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        module: Any = tempfile
        with self._lock:
            if not self._users:
                self._usual, module._gettempdir = module._gettempdir, self._folder
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    module._gettempdir = self._usual

    def _folder(self) -> Any:
        scratch = _scratch.get()
        return self._usual() if scratch is None else scratch.folder()


_scratch: contextvars.ContextVar[_Scratch | None] = contextvars.ContextVar("dagserve_secret", default=None)
_redirect = _Redirect()
os.register_at_fork(after_in_child=_redirect.reset_lock)
