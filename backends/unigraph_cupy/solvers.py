"""Makes an eager break of each call of CuPy's solvers, which no capture can hold."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy

from unigraph import eager
from unigraph_cupy.tracers import with_fixed_integers

_PACKAGES = ("cupy.linalg.", "cupyx.lapack.", "cupyx.linalg.", "cupyx.scipy.linalg.")
_SPARSE = "cupyx.scipy.sparse.linalg."
_ITERATIVE = frozenset(("cg", "cgs", "gmres", "minres", "bicgstab"))  # each gives `x, info`
# The data decide their results' shapes or types, and a replay could not go on if those changed.
_UNSTEADY = frozenset(("lstsq", "eig", "eigvals"))


def as_break(callee: Any) -> Callable[..., Any] | None:
    """Return a form of a solver that each replay calls. Return None for any other callee."""
    module = f"{getattr(callee, '__module__', '')}."
    if not (module.startswith((*_PACKAGES, _SPARSE)) and inspect.isroutine(callee)):
        return None
    if module.startswith(_SPARSE) and callee.__name__ in _ITERATIVE:
        return partial(_iterate, callee)
    return None if callee.__name__ in _UNSTEADY else partial(_call, callee)


def _call(solver: Any, /, *args: Any, **kwargs: Any) -> Any:
    return eager(solver)(*with_fixed_integers(args), **with_fixed_integers(kwargs))


def _iterate(solver: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Call an iterative solver. Its `info` may change, so it comes in an array, and is read."""
    solution, info = _call(partial(_with_info_on_device, solver), *args, **kwargs)
    return solution, info.item()


def _with_info_on_device(solver: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    solution, info = solver(*args, **kwargs)
    return solution, cupy.full((), info)
