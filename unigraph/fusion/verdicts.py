"""Remembers what proofs have found, in this process and in the kernel cache.

A verdict holds for one `Setting`. A file that is missing or damaged is a miss, so the proof is made
again.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

from unigraph.driver import kernel_cache, nvrtc
from unigraph.driver.api import driver_version
from unigraph.fusion.expression import Library

_KIND = "verdict"


class Setting(NamedTuple):
    """All that a verdict depends on, apart from the rule itself."""

    library: str
    version: str
    build: str
    card: str
    toolchain: str

    @classmethod
    def of(cls, library: Library, card: str) -> Setting:
        files = [(each.st_size, each.st_mtime_ns) for each in map(os.stat, library.files)]
        return cls(library.name, library.version, _digest(files), card, toolchain())


class Verdict(NamedTuple):
    formula: int | None
    """The position of the formula that matches; None if none does."""
    rule: str = ""
    """The rule and its types, for people. It is empty for a part of a larger proof."""
    evidence: str = ""


_known: dict[tuple[Setting, str], Verdict] = {}


@functools.cache
def toolchain() -> str:
    """Returns a digest of the compilers, and of this package, which writes and tries formulas."""
    files = (each for each in resources.files(__package__).iterdir() if each.is_file())
    return _digest(nvrtc.build(), driver_version(), sorted(each.read_bytes() for each in files))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def recall(setting: Setting, question: str) -> Verdict | None:
    if (setting, question) not in _known:
        path = kernel_cache.path_for(setting, question, kind=_KIND)
        if not (path and (data := kernel_cache.load(path))):
            return None
        _known[setting, question] = _parsed(data)[1]
    return _known[setting, question]


def record(setting: Setting, question: str, verdict: Verdict) -> Verdict:
    _known[setting, question] = verdict
    if path := kernel_cache.path_for(setting, question, kind=_KIND):
        kernel_cache.store(path, json.dumps([setting, verdict]).encode())
    return verdict


def on_disk() -> Iterator[tuple[Setting, Verdict]]:
    """Yields the verdicts on whole rules, from any setting."""
    return (each for each in map(_parsed, kernel_cache.load_all(_KIND)) if each[1].rule)


def _parsed(data: bytes) -> tuple[Setting, Verdict]:
    setting, verdict = json.loads(data)
    return Setting(*setting), Verdict(*verdict)
