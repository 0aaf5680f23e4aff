"""A progress bar, shown only on a terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

_WIDTH = 24


def with_progress(title: str, sizes: Sequence[int]) -> Iterator[int]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield from sizes
        return

    def show(done: int, note: str) -> None:
        bar = ("#" * (_WIDTH * done // len(sizes))).ljust(_WIDTH, "-")
        print(
            f"\r{title} [{bar}] {done}/{len(sizes)} {note}\x1b[K",
            end="",
            file=sys.stderr,
            flush=True,
        )

    try:
        for done, size in enumerate(sizes):
            show(done, f"size {size}")
            yield size
        show(len(sizes), "")
    finally:
        print(file=sys.stderr)
