"""Cells for the settings that host arithmetic reads implicitly: NumPy's and `decimal`'s.

`1 / count[0]` raises under `np.errstate(divide="raise")`, though no code looks that up. A package's
settings count once a call reaches anything of that package, so that other calls check nothing.
"""

from __future__ import annotations

import decimal
import functools
import sys
from operator import attrgetter
from typing import Any

import numpy as np

from unigraph.backend import Cell
from unigraph.class_cache import per_class
from unigraph.runner.guards import origin

_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_SIGNALS = tuple(decimal.DefaultContext.traps)
_fields_of = attrgetter(*_FIELDS)
# NumPy 2 gives this private variable a new object at each change. `geterr` is 10 times slower.
_ERROR_STATE = getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None)


def _read_error_state(_: object = None) -> tuple[Any, ...]:
    return tuple(np.geterr().values()), np.geterrcall()


_error_state_for = functools.lru_cache(maxsize=8)(_read_error_state)


def _error_state() -> tuple[Any, ...]:
    return _error_state_for(_ERROR_STATE.get()) if _ERROR_STATE else _read_error_state()


def _set_error_state(state: tuple[Any, ...]) -> None:
    np.seterr(**dict(zip(np.geterr(), state[0], strict=True)))
    np.seterrcall(state[1])


def decimal_context(path: str, context: decimal.Context | None) -> Cell:
    """Return the cell of a context, or with None, of whichever is current."""

    def get() -> tuple[Any, ...]:
        now = context or decimal.getcontext()
        signals = (tuple([each[signal] for signal in _SIGNALS]) for each in (now.traps, now.flags))
        return *_fields_of(now), *signals

    def put(state: tuple[Any, ...]) -> None:
        now, (*fields, traps, flags) = context or decimal.getcontext(), state
        for name, value in zip(_FIELDS, fields, strict=True):
            setattr(now, name, value)
        now.traps, now.flags = (dict(zip(_SIGNALS, each, strict=True)) for each in (traps, flags))

    return Cell(path, get, put)


SETTINGS = {
    "numpy": Cell("NumPy's error state", _error_state, _set_error_state),
    "decimal": decimal_context("decimal's context", None),
}
"""The cell of each package's settings, by the package's name."""


@per_class
def package_with_settings(kind: type) -> str:
    """Return the package whose settings a class's arithmetic follows, or an empty string."""
    packages = (origin.package_of(origin.module_of(base)) for base in kind.__mro__)
    return next((each for each in packages if each in SETTINGS), "")
