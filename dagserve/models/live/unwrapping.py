"""Finds the model in what was fetched: inside a sealed file, an archive, a wrapping folder or a numbered one."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from dagserve.backends.formats import recognise
from dagserve.errors import ModelError
from dagserve.models.live import archives
from dagserve.models.live.options import LiveOptions
from dagserve.models.live.stores import choose, local_entries
from dagserve.models.storage import sealing
from dagserve.models.storage.files import is_hidden
from dagserve.models.storage.locations import temporary_folder

_TRITON_FOLDER = "model.savedmodel"
_MAX_DEPTH = 16


@contextlib.contextmanager
def unwrapped(
    path: Path, number: int | None, live: LiveOptions, *, is_own_format: bool
) -> Iterator[tuple[Path, int | None]]:
    """Give a path for `load_model`, which lasts as long as the block, and the version's number.

    A format that `is_own_format`, for the user's own predictor, may well be a zip or a folder that wraps another.
    """
    is_unsealed = is_unpacked = False
    filename = live.filename
    with contextlib.ExitStack() as stack:
        for _ in range(_MAX_DEPTH):
            contents = _contents(path)
            files = [each for each in contents if each.is_file()]
            if number is None and (entries := local_entries(path))[0].name:
                entry = choose(entries, live.pinned)[0]
                path, number = path / entry.name, entry.number
            elif filename is not None and (path / filename).exists():
                path, filename = path / filename, None
            elif not is_unsealed and (sealed := _sealed_among(files, path, live)):
                if live.key is None:
                    raise ModelError(
                        "it is encrypted; pass its key as key=, or with --key-file or --key-env in a shell"
                    )
                path, is_unsealed = stack.enter_context(sealing.unsealed(sealed, live.key)), True
            elif not is_unpacked and (archive := _archive_among(files, path, is_own_format)):
                path, is_unpacked = stack.enter_context(temporary_folder()), True
                archives.extract(archive, path, live.max_bytes)
            elif (path / _TRITON_FOLDER).is_dir() and not is_own_format:
                path /= _TRITON_FOLDER
            elif (is_unpacked or not is_own_format) and _is_wrapper(contents):
                path = contents[0]
            else:
                break
        if filename is not None and path.name != filename:
            raise ModelError(f"it has no {filename}")
        if live.key is not None and not is_unsealed and path.exists():
            # Otherwise whoever can write the folder needs no key to have a model served.
            raise ModelError("key= was given, but it is not a sealed file, or its first bytes are damaged")
        if number is None and live.pinned is not None:
            raise ModelError(f"there is no version {live.pinned}, as it is not a folder of numbered versions")
        yield path, number


def _contents(path: Path) -> list[Path]:
    """What a folder shows, or the file itself."""
    return sorted(each for each in path.iterdir() if not is_hidden(each.name)) if path.is_dir() else [path]


def _is_wrapper(contents: list[Path]) -> bool:
    # A SavedModel that is being copied may have nothing but one of these yet.
    return len(contents) == 1 and contents[0].is_dir() and contents[0].name not in ("variables", "assets")


def _sealed_among(files: list[Path], path: Path, live: LiveOptions) -> Path | None:
    found = list(filter(sealing.is_sealed, files))
    return None if not found or (live.key is None and _holds_plain_model(path)) else _only(found)


def _archive_among(files: list[Path], path: Path, is_own_format: bool) -> Path | None:
    if is_own_format or path.is_dir():
        files = [file for file in files if file.name.endswith(archives.SUFFIXES)]
    found = list(filter(archives.is_archive, files))
    if not found or (path.is_dir() and (len(_contents(path)) > 1 if is_own_format else _holds_plain_model(path))):
        return None
    return _only(found)


def _holds_plain_model(path: Path) -> bool:
    with contextlib.suppress(ModelError):
        return path.is_dir() and bool(recognise(path))
    return False


def _only(found: list[Path]) -> Path:
    if len(found) > 1:
        raise ModelError(f"the folder holds several models; name one of {', '.join(file.name for file in found)}")
    return found[0]
