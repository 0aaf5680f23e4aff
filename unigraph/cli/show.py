"""`unigraph show`: summarises or converts a saved graph."""

from __future__ import annotations

import sys
from pathlib import Path

from unigraph.inspection import saved
from unigraph.inspection.formats import SUFFIXES


def run(file: str, output: str | None) -> int:
    if output is not None and Path(output).suffix.lower() not in SUFFIXES:
        raise ValueError(f"{output!r} names no format. End it in one of: {', '.join(SUFFIXES)}.")
    description = saved.load(file)
    text = str(description if output is None else description.dump(output))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0
