"""Writes a dump so that a failure leaves any older file whole."""

from __future__ import annotations

import os
import uuid
from pathlib import Path


def write_whole(path: str | os.PathLike[str], text: str) -> Path:
    given = Path(path).expanduser()
    if given.is_dir():
        raise ValueError(f"{given} is a folder. Name a file, such as {given / 'graph.dot'}.")
    if given.exists() and not given.is_file():  # a pipe or a terminal cannot be replaced
        given.write_text(text, encoding="utf-8", errors="replace")
        return given
    target = given.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return given
