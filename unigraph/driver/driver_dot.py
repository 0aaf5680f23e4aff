"""The driver's own DOT dump."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from unigraph.driver.api import call

VERBOSE = 1


def text(graph: int, flags: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.dot")
        call("cuGraphDebugDotPrint", graph, os.fsencode(path), flags)
        return path.read_text(errors="replace")
