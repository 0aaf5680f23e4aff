"""The native path: a replay in one call. The Python path is its reference, and its fallback."""

from __future__ import annotations

import importlib
from typing import Any

from unigraph import config


class PythonFront:
    """Stands in for the extension's `Front`, and always misses."""

    def __init__(self) -> None:
        self.launchers: list[Any] = []
        self.replays = self.native_replays = 0

    def attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self


def load() -> tuple[Any, str | None]:
    """The extension; or None, and why it is not used."""
    if not config.switch("UNIGRAPH_NATIVE", default=True):
        return None, "UNIGRAPH_NATIVE turns the native one off"
    try:
        return importlib.import_module("unigraph.runner.native._native"), None
    except ImportError:
        return None, "the native one was not built. Install a C compiler, then unigraph again"
