"""`eager`: a function that a capture calls between two graphs, where it would record any other."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from unigraph import trees
from unigraph.capture.breaks import Break, EagerCall, name_of
from unigraph.capture.outcome import New, Outcome
from unigraph.capture.session import Capture, current_capture

P = ParamSpec("P")
R = TypeVar("R")
Listener = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class _Thread(threading.local):
    listener: Listener | None = None


_thread = _Thread()


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Hand this thread's eager calls to `listener`, which decides whether they run."""
    previous, _thread.listener = _thread.listener, listener
    try:
        yield
    finally:
        _thread.listener = previous


def is_listening() -> bool:
    """Return whether this thread is in a watched call, and not in one of its eager functions."""
    return _thread.listener is not None


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """Keep a function out of graphs: a capture ends a segment here, and each replay calls it.

    It sees real data. It may write into its arguments, or return new arrays of fixed shapes.
    """
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"eager takes a function or a method, and got {function!r}.")

    @functools.wraps(function, updated=())
    def eager_call(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = call_eagerly(function, args, kwargs)
        return result

    return eager_call


_WRAPPER_CODE = eager(id).__code__


def is_eager(function: object) -> bool:
    return getattr(function, "__code__", None) is _WRAPPER_CODE


def call_eagerly(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if listener := _thread.listener:
        with listening(None):
            return listener(function, args, kwargs)
    capture = current_capture()
    if capture is None:
        return function(*args, **kwargs)
    return _break_and_run(capture, function, args, kwargs)


def _break_and_run(
    capture: Capture, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """For a capture made by hand, which has no earlier call to learn the result from."""
    backend, name = capture.backend, name_of(function)
    closed = {id(each) for each in (*args, *kwargs.values()) if not _has_pool_array(capture, each)}
    call = EagerCall(function, args, kwargs, backend, closed, opens_objects=False)
    with capture.between_segments(name, runs=True):
        step = Break(capture, call)
        result = call()
    outcome = Outcome(backend, result, call.arrays, closed)
    if call.changed_containers() or call.moved_arrays():
        raise capture.fail(
            f"{name} reshaped an argument, or changed a container of the graph's arrays",
            "Write into the arrays, or return new ones",
        )
    if any(isinstance(source, New) and source.needs_gradient for source in outcome.sources):
        raise capture.fail(
            f"gradients cannot pass through the eager call of {name}", "Capture under no_grad()"
        )
    capture.program.steps.append(step)
    stand_in = step.expect(capture, outcome, call)
    capture.before_next_segment = functools.partial(step.carry, result, call.arrays)
    return stand_in


def _has_pool_array(capture: Capture, value: Any) -> bool:
    """Other containers are the caller's own, and each replay passes them as they are then."""
    flattener, backend = trees.Flattener(), capture.backend
    flattener.add(value)
    arrays = filter(backend.owns, flattener.leaves)
    return any(
        capture.memory_tracker.allocated(backend.storage(array).extent.start) for array in arrays
    )
