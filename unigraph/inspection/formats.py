"""Writes a dump, by its suffix, so that a failure leaves any older file whole."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

from unigraph.inspection.description import Description
from unigraph.inspection.dot import render, to_dot
from unigraph.inspection.page import to_html
from unigraph.inspection.saved import to_json

SUFFIXES = (".dot", ".gv", ".svg", ".png", ".json", ".html", ".htm")


def dump(description: Description, path: str | os.PathLike[str]) -> Path:
    suffix = Path(path).suffix.lower()
    if suffix == ".json":
        return write_whole(path, to_json(description))
    if suffix in (".html", ".htm"):
        return write_whole(path, to_html(description))
    return dump_dot(to_dot(description), path)


def dump_dot(dot: str, path: str | os.PathLike[str]) -> Path:
    suffix = Path(path).suffix.lower()
    return write_whole(path, render(dot, suffix[1:]) if suffix in (".svg", ".png") else dot)


def write_whole(path: str | os.PathLike[str], content: str | bytes) -> Path:
    data = content.encode(errors="replace") if isinstance(content, str) else content
    given = Path(path).expanduser()
    if given.is_dir():
        raise ValueError(f"{given} is a folder. Name a file, such as {given / 'graph.dot'}.")
    if given.exists() and not given.is_file():  # a pipe or a terminal cannot be replaced
        given.write_bytes(data)
        return given
    target = given.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(data)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return given
