"""Runs the calls that CuPy refuses in a capture, such as its solvers, between two segments."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy

from unigraph import eager
from unigraph.values import Traced, is_plain_type
from unigraph_cupy import reads

_ITERATIVE = frozenset(("cg", "cgs", "gmres", "minres", "bicgstab"))  # each gives `x, info`


def between_segments(callee: Any) -> Callable[..., Any] | None:
    """Return a form of one of CuPy's functions that each replay calls. None for any other."""
    module = str(getattr(callee, "__module__", ""))
    if not (module.startswith(("cupy.", "cupyx.")) and inspect.isroutine(callee)):
        return None
    if module.startswith("cupyx.scipy.sparse.linalg.") and callee.__name__ in _ITERATIVE:
        return partial(_iterate, callee)
    return eager(callee)


def _iterate(solver: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Solve as a read of the device, which a replay can undo if `info` leads elsewhere."""
    observer = reads.stand_ins.context()
    if not (observer and observer.host and all(map(_is_data, (*args, *kwargs.values())))):
        return eager(solver)(*args, **kwargs)
    with reads.stand_ins.bypassed():
        solution, info = observer.host.read(solver.__name__, partial(_solve, solver), args, kwargs)
    return solution, info.item()


def _solve(solver: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    solution, info = solver(*args, **kwargs)
    return solution, cupy.full((), info)


def _is_data(value: Any) -> bool:
    """Return whether an argument brings no code of the user's, as a callback would."""
    kind: type = type(value)
    is_sparse = kind.__module__.startswith("cupyx.scipy.sparse.") and not callable(value)
    return is_sparse or kind is cupy.ndarray or is_plain_type(kind) or issubclass(kind, Traced)
