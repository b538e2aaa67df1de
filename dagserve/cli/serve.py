"""`dagserve serve`: from its start, through the signal that ends it."""

import argparse
import logging
import os
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dagserve.backends.predictor import TensorSpec
from dagserve.cli.config_file import Config, read_config
from dagserve.cli.declaring import declare_steps
from dagserve.cli.importing import describe_failure
from dagserve.cli.printing import show
from dagserve.cli.reading import take_token
from dagserve.cli.settings import SERVER, Settings, add_flags, merged, rivals_among
from dagserve.errors import Error, logger
from dagserve.serving import api

if TYPE_CHECKING:
    from dagserve.serving.served import Served
    from dagserve.serving.server import Server

_LOOK_SECONDS = 1.0


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "serve steps and models over the Open Inference Protocol and TensorFlow Serving's"
    command = commands.add_parser(
        "serve",
        help=summary,
        description=summary,
        usage="dagserve serve [TARGET ...] [--config FILE] [settings]",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    command.set_defaults(command=serve)
    command.add_argument(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="module:step, file.py:step, a model's file, folder or URL, a folder of models, or a models.config; "
        "each may follow NAME=",
    )
    command.add_argument("--config", type=Path, metavar="FILE", help="TOML with the same settings; flags beat it")
    add_flags(command)


class _Signals:
    """The first SIGTERM or Ctrl-C interrupts the main thread."""

    def __init__(self) -> None:
        self.has_come = False
        self._process = os.getpid()

    def listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._handle)

    def stop_listening(self) -> None:
        """Ctrl-C now ends the process at once. SIGTERM often comes twice, through a wrapper, and does nothing."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._process:
            return _handle_in_child(number)
        if not self.has_come:
            self.has_come = True
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            self.stop_listening()
            signal.raise_signal(signal.SIGINT)


def _handle_in_child(number: int) -> None:
    """A forked worker must end when its pool says so. The first Ctrl-C reaches it too, but is meant for the server."""
    signal.signal(number, signal.SIG_DFL)
    if number == signal.SIGTERM:
        signal.raise_signal(number)


def serve(targets: Sequence[str] = (), config: Path | None = None, **flags: Any) -> None:
    signals, server, closing = _Signals(), None, {}
    try:
        signals.listen()
        file = Config() if config is None else read_config(config)
        settings = {name: value for name, value in merged(file.settings, flags).items() if name in SERVER}
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        logger.setLevel(settings.pop("log_level", "info").upper())
        if "grace" in settings:
            closing["timeout"] = settings.pop("grace")
        server = _start(targets, flags, file, settings)
        signals.listen()  # The user's modules may have set handlers of their own.
        if not signals.has_come:
            show(_banner(server))
        while not signals.has_come:  # Its interruption may have been swallowed, as in a finalizer.
            time.sleep(_LOOK_SECONDS)
    except KeyboardInterrupt:
        pass
    except Exception as error:
        if not signals.has_come:  # A library that is interrupted as it loads may raise anything.
            logger.debug("the start failed", exc_info=error)
            is_ours = isinstance(error, Error | argparse.ArgumentTypeError)
            raise Error(" ".join((str(error) if is_ours else describe_failure(error)).split())) from None
    finally:
        signals.stop_listening()
        if server is not None:
            logger.info("finishing the requests under way")
            server.close(**closing)


def _start(targets: Sequence[str], flags: Settings, file: Config, settings: Settings) -> "Server":
    if rivals := rivals_among(flags):
        raise Error(f"{rivals} say the same thing; give only one")
    if "tls_key" in settings and "tls_cert" not in settings:
        raise Error("tls-key needs tls-cert too")
    settings.pop("name", None)
    token = take_token(settings)
    return api.serve(declare_steps(targets, flags, file), token=token, **settings)


def _banner(server: "Server") -> str:
    lines = [f"Serving on {' and '.join(filter(None, [server.url, server.grpc_url]))}"]
    return "\n".join(lines + [line for served in server._gateway.served.values() for line in _describe(served)])


def _describe(served: "Served") -> list[str]:
    versions, signatures = served.versions, served.signatures()
    lines = [f"  {served.name}: {served.platform}, version{'s' * (len(versions) > 1)} {', '.join(map(str, versions))}"]
    for name, endpoint in signatures.items():
        shown = name if len(signatures) > 1 else ""
        lines.append(
            f"    {shown}({_tensors(endpoint.inputs)})" + f" -> {_tensors(endpoint.outputs)}" * bool(endpoint.outputs)
        )
    return lines


def _tensors(specs: Mapping[str, TensorSpec | None]) -> str:
    return ", ".join(name if spec is None else f"{name}: {_type(spec)}" for name, spec in specs.items())


def _type(spec: TensorSpec) -> str:
    sizes = ["..."] if spec.shape is None else ["?" if size is None else str(size) for size in spec.shape]
    return ("string" if spec.dtype.kind == "O" else spec.dtype.name) + f"[{','.join(sizes)}]" * bool(sizes)
