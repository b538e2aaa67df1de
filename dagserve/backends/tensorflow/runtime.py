"""Opens TensorFlow's library once, and sets up sessions to share the process with the host's own TensorFlow."""

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

from dagserve.backends.tensorflow import protos
from dagserve.backends.tensorflow.wheel import wheel_folder
from dagserve.errors import Error, ModelError
from dagserve_ext import tf_library, tf_session

_LIBRARY_NAMES = ("libtensorflow_cc.so.2", "libtensorflow_cc.2.dylib", "libtensorflow_cc.dylib")
_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_FORKED_WITHOUT_EXEC = 0x40  # Among the flags in /proc/self/stat.

_opening = threading.Lock()
os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)


def start(op_libraries: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Make TensorFlow ready for use in this process, with the operations of `op_libraries` registered."""
    with _opening:
        _open_library()
        _look_for_lost_threads(os.getpid())
    tf_library.require_threads()
    for path in op_libraries:
        try:
            tf_library.load_op_library(os.fsencode(path))
        except Error as cause:
            raise ModelError(f"the op library {path} cannot be loaded: {cause}") from cause


def session_config() -> protos.Message:
    """The ConfigProto of every session."""
    config = protos.new("ConfigProto", allow_soft_placement=True)
    config.gpu_options.allow_growth = True
    config.experimental.optimize_for_static_graph = True  # These two each spare a copy of the graph's constants.
    config.experimental.disable_output_partition_graphs = True
    # The first session sizes the process-wide pools for good. So the pool between operations is one of our own, and
    # the pool within them gets the size that the host has asked for, or else TensorFlow's default.
    config.session_inter_op_thread_pool.add(global_name="dagserve")
    with contextlib.suppress(KeyError, AttributeError):
        host_threading = sys.modules["tensorflow"].config.threading
        config.intra_op_parallelism_threads = host_threading.get_intra_op_parallelism_threads()
    return config


@functools.cache
def _open_library() -> None:
    folder = wheel_folder()
    path = next((folder / name for name in _LIBRARY_NAMES if (folder / name).exists()), None)
    if path is None:
        raise ModelError(f"{folder} has none of {', '.join(_LIBRARY_NAMES)}; install the extra dagserve[tensorflow]")
    log_symbols = None if _LOG_LEVEL in os.environ else _log_level_symbols(folder / "include")
    mute_opening = log_symbols is not None and "tensorflow" not in sys.modules
    if mute_opening:
        os.environ[_LOG_LEVEL] = "3"
    try:
        tf_library.open_library(os.fsencode(path))
    finally:
        if mute_opening:
            del os.environ[_LOG_LEVEL]
    if log_symbols is not None:
        tf_library.mute_logs_during_calls(*log_symbols, 0 if mute_opening else None)


def _log_level_symbols(headers: Path) -> tuple[bytes, bytes] | None:
    """The C++ names that get and set the log level, if TensorFlow logs through Abseil and so can be unmuted."""
    try:
        logging = (headers / "xla/tsl/platform/logging.h").read_bytes()
        options = (headers / "absl/base/options.h").read_bytes()
    except OSError:
        return None
    release = re.search(rb"^#define ABSL_OPTION_INLINE_NAMESPACE_NAME (\w+)", options, re.M)
    if release is None or b"absl/log/log.h" not in logging:
        return None
    namespace = b"_ZN4absl%d%s" % (len(release[1]), release[1])
    return namespace + b"11MinLogLevelEv", namespace + b"14SetMinLogLevelENS0_18LogSeverityAtLeastE"


@functools.cache
def _look_for_lost_threads(process_id: int) -> None:
    """Notice that the host's own TensorFlow ran before a fork, which no hook of ours was there to see."""
    process = Path("/proc", str(process_id))
    if "tensorflow" not in sys.modules or not process.exists():
        return
    flags = int((process / "stat").read_bytes().rpartition(b")")[2].split()[6])
    if not flags & _FORKED_WITHOUT_EXEC:
        return
    for thread in (process / "task").iterdir():
        with contextlib.suppress(OSError):
            if (thread / "comm").read_bytes().startswith(b"tf_Compute"):
                return  # The host started TensorFlow in this very process.
    # A session with one thread of its own starts more only if the process-wide pool is yet to be made.
    config = session_config()
    config.session_inter_op_thread_pool[0].Clear()
    config.session_inter_op_thread_pool[0].num_threads = 1
    tf_library.op_def("NoOp")  # The first graph starts a thread too.
    before = set((process / "task").iterdir())
    with contextlib.closing(tf_session.Session(b"", config.SerializeToString())):
        if len(set((process / "task").iterdir()) - before) <= 1:
            tf_library.note_lost_threads()
