"""`dagserve serve`: from its start, through the signal that ends it."""

import argparse
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dagserve.cli.banner import banner
from dagserve.cli.config_file import Config, read_config
from dagserve.cli.credentials import take_token
from dagserve.cli.declaring import declare_steps
from dagserve.cli.flags import add_flags
from dagserve.cli.importing import describe_failure
from dagserve.cli.kinds import PATH
from dagserve.cli.printing import show
from dagserve.cli.settings import LOG_LEVEL, SERVER, TARGET, Settings, merged, rivals_among
from dagserve.cli.signals import Signals
from dagserve.errors import Error, logger
from dagserve.serving import api
from dagserve.serving.server import GRACE, Server

_LOOK_SECONDS = 1.0


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [TARGET ...] [--config FILE] [settings]"
    command.add_argument(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="module:step, file.py:step, a model's file, folder or URL, a folder of models, or a models.config; "
        "each may follow NAME=",
    )
    command.add_argument(
        "--config", type=PATH.from_flag, metavar="FILE", help="TOML with the same settings; flags beat it"
    )
    add_flags(command.add_argument_group("the server"), *SERVER)
    add_flags(command.add_argument_group("each target that it applies to"), *TARGET)


def serve(targets: Sequence[str] = (), config: str | None = None, **flags: Any) -> None:
    signals, server = Signals(), None
    try:
        signals.listen()
        file = Config() if config is None else read_config(Path(config))
        settings = {name: value for name, value in merged(file.settings, flags).items() if name in SERVER}
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        logger.setLevel(settings.pop("log_level", LOG_LEVEL).upper())
        grace = settings.pop("grace", GRACE)
        server = _start(targets, flags, file, settings)
        signals.listen()  # The user's modules may have set handlers of their own.
        if not signals.has_come:
            show(banner(server))
        while not signals.has_come:  # Its interruption may have been swallowed, as in a finalizer.
            time.sleep(_LOOK_SECONDS)
    except KeyboardInterrupt:
        pass
    except Exception as error:
        if not signals.has_come:  # A library that is interrupted as it loads may raise anything.
            logger.debug("the start failed", exc_info=error)
            cause = str(error) if isinstance(error, Error) else describe_failure(error)
            raise Error(" ".join(cause.split())) from None
    finally:
        signals.stop_listening()
        if server is not None:
            logger.info("finishing the requests under way")
            server.close(grace)


def _start(targets: Sequence[str], flags: Settings, file: Config, settings: Settings) -> Server:
    if rivals := rivals_among(flags):
        raise Error(f"{rivals} say the same thing; give only one")
    if "tls_key" in settings and "tls_cert" not in settings:
        raise Error("tls-key needs tls-cert too")
    settings.pop("name", None)
    token = take_token(settings)
    return api.serve(declare_steps(targets, flags, file), token=token, **settings)
