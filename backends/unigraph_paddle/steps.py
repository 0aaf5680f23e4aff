"""Turns the operators that draw, or take a changing number, into steps between two segments.

A kernel's scalars and random offsets are fixed by its capture. So each replay calls such an
operator as the user's code did, which gives eager's bits and leaves eager's generator state.
"""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from unigraph.backend import Backend, Host, Observer, dtype_name
from unigraph_paddle import private
from unigraph_paddle.stand_ins import Operator
from unigraph_paddle.tensors import alias_of, layout_of, leaves_in, map_tensors, tensors_in

# These draw as many numbers, and succeed alike, whatever their tensors hold.
_DRAWS = frozenset(
    (
        *("dropout", "dropout_", "rrelu", "gumbel_softmax", "exponential_"),
        *("gaussian", "gaussian_inplace_", "truncated_gaussian_random"),
        *("randint", "random_", "randperm", "uniform", "uniform_inplace_"),
    )
)
_IS_TEST_AT = {"dropout": 3, "dropout_": 3, "rrelu": 3}  # the argument that turns their draws off
CHECKED_DRAWS = frozenset(
    ("bernoulli", "binomial", "dirichlet", "multinomial", "poisson", "standard_gamma")
)
"""Draws that may check their tensors' values on the host, and so are treated as reads."""

# On floating-point tensors, these take any number without raising.
_OPERATORS = "add radd sub rsub mul rmul div rdiv truediv rtruediv pow rpow lt le gt ge eq ne"
_TOTAL = frozenset((*map("__{}__".format, _OPERATORS.split()), *private.SCALINGS, "pow", "pow_"))
# The place of the arguments that are values. To any other operator, an integer may be a size.
_VALUES_AT = {
    **dict.fromkeys(_TOTAL | {"__floordiv__", "__rfloordiv__", "__mod__", "__rmod__"}, slice(None)),
    **dict.fromkeys(("clip", "clip_", "fill_"), slice(None)),
    **dict.fromkeys(("full", "full_like"), slice(1, 2)),
    "_setitem_dygraph": slice(2, 3),
}
_FLOATS = (float, np.floating)
_NEVER_FED = frozenset((*private.UPLOADS, *private.OPAQUE, "_getitem_dygraph"))


class _Thread(threading.local):
    is_feeding = False


_thread = _Thread()


def is_feeding() -> bool:
    """Return whether the operator that is being captured will be left out of the graph."""
    return _thread.is_feeding


def is_draw(name: str, args: tuple[Any, ...]) -> bool:
    at = _IS_TEST_AT.get(name, len(args))
    return name in _DRAWS and not (at < len(args) and args[at] is True)


class Steps:
    """Makes the steps of one capture."""

    def __init__(self, backend: Backend, observer: Observer, host: Host) -> None:
        self._backend, self._observer, self._host = backend, observer, host
        self._modes = backend.semantics.fixed_modes()

    def tracers_in(self, arguments: Any) -> list[Any]:
        return list(filter(self._host.is_traced, leaves_in(arguments)))

    def obstacle(self, args: Any, kwargs: dict[str, Any]) -> str | None:
        """Return why no replay could call an operator as the capture does, if that is so."""
        semantics, tensors = self._backend.semantics, tensors_in((args, kwargs))
        if not all(map(self.is_plain, tensors)):
            return "from a tensor that is not a dense one on the device"
        if kwargs.get("out") is not None:
            return "into out="
        if semantics.gradients_enabled() and any(map(semantics.requires_gradient, tensors)):
            return "from a tensor that needs gradients"
        if semantics.fixed_modes() != self._modes:
            return "under an auto_cast or other settings that the function has switched"
        return None

    def is_plain(self, tensor: Any) -> bool:
        return self._backend.owns(tensor) and private.has_memory(tensor) and tensor.is_dense()

    def with_values_only(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the arguments, with all tracers specialized but those that a step may take."""
        host = self._host
        if name in _NEVER_FED or any(map(private.forces_host, args)) or self.obstacle(args, kwargs):
            return host.specialized((args, kwargs))
        values = range(len(args))[_VALUES_AT.get(name, slice(0))]

        def keep(each: Any, is_value: bool) -> Any:
            kinds = (*_FLOATS, int, np.integer) if is_value else _FLOATS
            is_fed = host.is_traced(each) and isinstance(each, kinds)
            return each if is_fed else host.specialized(each)

        return (
            tuple(keep(each, at in values) for at, each in enumerate(args)),
            {key: keep(each, name in _TOTAL) for key, each in kwargs.items()},
        )

    def feed(self, name: str, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Capture an operator only for the sake of its results, and have each replay call it."""
        observer, tensors = self._observer, tensors_in((args, kwargs))
        # The function may reshape a tensor in place later on, which must not reach the step.
        with observer.unmonitored():  # Paddle 2 makes a view through another package's decorator
            aliases = {id(each): alias_of(each) for each in tensors}
        originals = {id(aliases[id(each)]): each for each in tensors}
        layouts = list(map(layout_of, aliases.values()))
        is_total = name in _TOTAL and all("float" in dtype_name(each.dtype) for each in tensors)
        may_raise = bool(self.tracers_in((args, kwargs))) and not is_total
        args, kwargs = map_tensors(lambda each: aliases[id(each)], (args, kwargs))
        observer.is_blind = True  # the core is not told what the step writes
        _thread.is_feeding = True
        try:
            result = self._host.feed(name.strip("_"), operator, args, kwargs, may_raise=may_raise)
        finally:
            _thread.is_feeding = False
        has_moved = layouts != list(map(layout_of, aliases.values()))
        if has_moved or not all(map(self._backend.owns, tensors_in(result))):
            self._host.specialized((args, kwargs))  # which has changing arguments keyed by value
            cause = f"{name} moves a tensor or makes one on the host, and a replay could not"
            observer.refuse(cause, "Do that outside the function")
        return map_tensors(lambda each: originals.get(id(each), each), result)
