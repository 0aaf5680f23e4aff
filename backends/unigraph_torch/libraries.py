"""What a recording uses of PyTorch's caches: each thing is kept alive, or checked at each replay.

FFT plans, cuBLAS's workspaces and cuDNN's dropout state have a file each.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from unigraph.backend import GpuDevice, GpuGraph, ModuleOwners, Stream
from unigraph_torch import dropout, memory, plans, private, workspaces

Hazard = Callable[[], str | None]

_SEEDING = "after the generator is seeded, an RNN with dropout must first run eagerly"
_compiled_kernels = ModuleOwners(private.module_of)
_open: LibraryUse | None = None


class NotWarm(RuntimeError):
    """A library has set-up to do. Unlike after a refusal, `graphed` warms up and tries again."""


class Uses(NamedTuple):
    held: list[object]
    hazard: Hazard | None
    caveat: str | None


def notice(operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """For each operator that `graphed` is about to capture."""
    if _open:
        _open.notice(operator, args, kwargs)


class LibraryUse:
    """Made before the stream starts capturing, and ended after it has stopped."""

    def __init__(self, device: GpuDevice, stream: Stream) -> None:
        global _open
        self._device, self._stream = device, stream
        self._generator = torch.cuda.default_generators[device.index]
        self._is_requested = private.rnn_reseed_getter(self._generator)
        self._dropout_state = dropout.current_buffer(self._generator)
        self._was_requested = self._is_requested()
        self._follows_seeds = self._took_request = False
        self._plans = plans.cache_of(device)
        with private.unwatched():
            self._plans.begin(stream)
        _open = self

    def notice(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if private.is_fft(operator) and self._plans.take_coldness():
            raise NotWarm("an FFT whose plan is not cached must first run eagerly")
        if (state := private.dropout_state_in(operator, args)) is not None:
            self._dropout_state, self._follows_seeds = state, True
        elif dropout.is_seeding(operator, args, kwargs) and (
            self._was_requested is None or (self._was_requested and not self._is_requested())
        ):
            self._took_request = True
            raise NotWarm(_SEEDING)

    def discard(self) -> None:
        self._close(None)

    def end(self, graph: GpuGraph, pool: memory.PoolId, segments: list[memory.Segment]) -> Uses:
        of_plans = self._close(graph)
        hazards = [
            of_plans,
            workspaces.hazard_of(graph, self._stream, pool, segments, self._device),
        ]
        state, self._dropout_state = self._dropout_state, None
        held: list[object] = [state]
        if self._follows_seeds and state is not None:
            hazards.append(dropout.Replaced(self._generator, state))
        if kinds := private.kernels_that_unload():
            held += _compiled_kernels.of(graph, kinds, lambda name: not name.startswith("_Z"))
        caveat = None
        if self._took_request:  # and the function has caught the error
            caveat = f"{_SEEDING.capitalize()}. Warm up after seeding."
        elif of_plans and of_plans():
            caveat = f"{plans.LOST}. Clear it outside the capture."
        return Uses(held, _first_of([each for each in hazards if each]), caveat)

    def _close(self, graph: GpuGraph | None) -> Hazard | None:
        global _open
        _open = None
        if self._took_request or (self._was_requested and not self._is_requested()):
            dropout.request_again(self._generator)
        with private.unwatched():
            return self._plans.end(graph, self._stream)


def _first_of(hazards: Sequence[Hazard]) -> Hazard | None:
    if len(hazards) > 1:
        return functools.partial(_ask, hazards)
    return hazards[0] if hazards else None


def _ask(hazards: Sequence[Hazard]) -> str | None:
    for hazard in hazards:
        if cause := hazard():
            return cause
    return None
