"""The native path: a replay in one call. The Python path is its reference, and its fallback.

The extension links to nothing: it reads tensors through DLPack, and is handed the driver's entry
points. A call that it does not recognise is a miss that has done nothing. It leaves to Python the
padded and verified calls, arguments in dict subclasses or slots, tensor subclasses as arguments or
gradients, arrays that overlap or have gaps, and calls on a new or raw stream.

Short graphs get patched gather and scatter nodes. Longer ones get separate launches for their
copies, so that outputs are allocated while they run.
"""

from __future__ import annotations

import importlib
import sys
import sysconfig
from typing import Any

from unigraph import config

_IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


class NoFastPath:
    """Stands in for the extension's `FastPath`, and always misses."""

    def __init__(self) -> None:
        self.launchers: list[Any] = []
        self.replays = self.native_replays = 0
        self.due = sys.maxsize

    def attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self


def load() -> tuple[Any, str | None]:
    """The extension; or None, and why it is not used."""
    if not config.switch("UNIGRAPH_NATIVE", default=True):
        return None, "UNIGRAPH_NATIVE turns the native one off"
    if _IS_FREE_THREADED:  # importing the extension would turn the GIL on
        return None, "the native one needs the GIL, and this Python is free-threaded"
    try:
        return importlib.import_module("unigraph.runner.replay.native._native"), None
    except ModuleNotFoundError:
        return None, "the native one was not built. Install a C compiler, then unigraph again"
    except ImportError as error:
        return None, f"the native one did not load ({error}). Install unigraph again"
