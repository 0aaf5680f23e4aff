"""Keeps a framework's compiler, which follows every Python call, out of unigraph's own code."""

from __future__ import annotations

import pkgutil
import sys
from contextlib import suppress

from unigraph.backend.registry import BUILT_IN


def keep_compilers_out() -> None:
    """Covers the code that is loaded so far. It imports no framework.

    A compiler may meet unigraph before any array has, so this cannot wait for a backend to load.
    """
    for entry in BUILT_IN.values():
        if entry.compiler_fence and sys.modules.get(entry.framework or ""):
            with suppress(Exception):  # a broken framework is reported when its backend loads
                pkgutil.resolve_name(entry.compiler_fence)()
