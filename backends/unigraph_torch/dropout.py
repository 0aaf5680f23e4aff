"""The random state of cuDNN's RNNs, which lies in a buffer that PyTorch caches.

Setting the default generator's seed or state leaves a request. The next RNN with dropout then
draws a seed, reads it on the host, and replaces the buffer.
"""

from __future__ import annotations

from typing import Any

import torch

from unigraph_torch import private
from unigraph_torch.dispatch import LightDispatchMode, is_composite, is_operator

_RESEEDED = "the random generator was seeded, after which cuDNN's RNNs get a new dropout state"


def get_state(generator: torch.Generator) -> bytes:
    """A generator's state, and whether there is a request."""
    is_requested = _is_default(generator) and private.rnn_reseed_getter(generator)()
    return generator.get_state().numpy().tobytes() + bytes([bool(is_requested)])


def set_state(generator: torch.Generator, state: bytes) -> None:
    target = generator if state[-1] else quiet(generator)
    target.set_state(torch.frombuffer(bytearray(state[:-1]), dtype=torch.uint8))


def quiet(generator: torch.Generator) -> torch.Generator:
    """A generator with the same state, which can be set without leaving a request."""
    return generator.graphsafe_get_state() if _is_default(generator) else generator


def _is_default(generator: torch.Generator) -> bool:
    return any(private.is_same_generator(generator, each) for each in torch.cuda.default_generators)


def request_again(generator: torch.Generator) -> None:
    """For an RNN that has taken the request, and was stopped."""
    generator.set_state(generator.get_state())


def is_seeding(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this is the draw with which an RNN begins to answer a request."""
    if operator is not torch.ops.aten.random_.default or kwargs.get("generator") is None:
        return False
    return bool(_is_default(kwargs["generator"]) and args[0].shape == ())


class _Found(Exception):
    pass


class _StopAtRnn(LightDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.buffer: torch.Tensor | None = None
        self.took_request = False

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.buffer = private.dropout_state_in(func, args)
        self.took_request = is_seeding(func, args, kwargs)
        if self.took_request or self.buffer is not None:
            raise _Found
        if is_operator(func) and is_composite(func, "cuda"):
            return self.in_parts(func, args, kwargs)
        with private.unwatched():
            return func(*args, **kwargs)


def current_buffer(generator: torch.Generator) -> torch.Tensor | None:
    """What the next RNN would use; None if it would make a new one. Nothing is launched."""
    if private.rnn_reseed_getter(generator)():
        return None
    stop = _StopAtRnn()
    with torch.inference_mode(False), torch.autocast("cuda", enabled=False):
        with private.unwatched():
            weight = torch.empty(1, 1, dtype=torch.float32, device=generator.device)
            step = weight[None]
        try:
            with stop:
                torch.rnn_tanh(step, step, [weight, weight], False, 1, 0.5, True, False, False)
        except _Found:
            if stop.took_request:
                request_again(generator)
    return stop.buffer


class Replaced:
    """The hazard of a graph that must draw what eager would.

    Asking PyTorch takes a hundred microseconds, so it is asked only after a sign of change.
    """

    def __init__(self, generator: torch.Generator, buffer: torch.Tensor) -> None:
        self._generator, self._buffer = generator, buffer
        self._is_requested = private.rnn_reseed_getter(generator)
        self._holders = private.holder_count_getter(buffer)
        self._signs: object = None
        self._offset = 0

    def __call__(self) -> str | None:
        generator = self._generator
        try:
            seed, offset = generator.initial_seed(), generator.get_offset()
        except RuntimeError:  # inside someone's capture, where nothing is replayed
            return None
        # If another RNN has taken the request, the cache has let go of the buffer.
        if (
            self._is_requested() is not False
            or (self._holders(), seed) != self._signs
            or offset < self._offset
        ):
            if not self._is_current():
                return _RESEEDED
            self._signs = self._holders(), seed
        self._offset = offset
        return None

    def _is_current(self) -> bool:
        current = current_buffer(self._generator)
        return current is not None and current.data_ptr() == self._buffer.data_ptr()
