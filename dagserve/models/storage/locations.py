"""Where dagserve keeps files between runs, and during a load."""

import contextlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

IN_USE_SECONDS = 600  # Another process may be loading what was asked of the cache this recently.


def absolute(path: str | os.PathLike[str]) -> Path:
    """A path as the user typed it, made safe against a later `chdir`."""
    return Path(os.path.expanduser(os.fsdecode(path))).absolute()


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dagserve")
    return absolute(os.environ.get("DAGSERVE_CACHE") or default)


def age(path: Path) -> float:
    """The seconds since something in the cache was last used."""
    return time.time() - path.stat().st_mtime


@contextlib.contextmanager
def temporary_folder(prefix: str = "dagserve-", within: Path | None = None) -> Iterator[Path]:
    """Unlike `tempfile`'s, it is not removed by the exit of a child that was forked meanwhile."""
    folder, owner = tempfile.mkdtemp(prefix=prefix, dir=within), os.getpid()

    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    remove_once = weakref.finalize(remove, remove)  # At exit too, for a thread that never gets to the end.
    try:
        yield Path(folder)
    finally:
        remove_once()
