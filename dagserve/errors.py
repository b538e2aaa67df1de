"""The errors that dagserve raises, its log, and the one way to import an optional package."""

import importlib
import logging
from types import ModuleType

from dagserve_ext.errors import BatchError, Closed, Error, GraphError, InputError, ModelError, Overloaded

__all__ = ["BatchError", "Closed", "Error", "GraphError", "InputError", "ModelError", "Overloaded", "import_extra"]

logger = logging.getLogger("dagserve")


def import_extra(module: str, extra: str, error: type[Error] = Error) -> ModuleType:
    """Import an optional package, or raise `error` naming the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        raise error(f"this needs {module}, which comes with the extra dagserve[{extra}]: {cause}") from cause
