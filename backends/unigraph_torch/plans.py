"""Notices when PyTorch may have destroyed an FFT plan that a graph uses.

A plan owns its kernels and tables, and cannot be held or looked up. But the cache drops its oldest
first. So an older plan that nobody uses dies before the graph's do, and its tables show that.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from unigraph.backend import Extent, GpuDevice, GpuGraph, Stream
from unigraph_torch import memory
from unigraph_torch.streams import briefly_on

LOST = "PyTorch's cuFFT plan cache was cleared or has overflowed, and the graph uses plans from it"
_FFT_KERNEL = re.compile("fft|R2C|C2R")
_SENTINEL_LENGTHS = (1319, 131)  # primes, whose plans have tables of their own
_SENTINEL_GAP = 977  # between its rows, so that it is nobody else's plan
_ROOM = 4096
_ADDRESSES = range(1 << 32, 1 << 57)


class PlanCache:
    """Each method needs the stream not to be capturing."""

    def __init__(self, device: GpuDevice, native: Any) -> None:
        self._device, self._native = device, native
        self._sentinel: memory.Identities | None = None
        self._raised_limit: int | None = None
        self._was_lost = False
        self._limit = self._wide_limit = self._size = 0
        self._is_older = False

    def begin(self, stream: Stream) -> None:
        """Until `end`, no plan is evicted."""
        native = self._native
        self._limit, self._size = native.max_size, native.size
        if self._size and self._limit == self._raised_limit:
            self._post_sentinel(stream)  # it has been given a place before
        self._wide_limit = native.max_size = min(self._limit + _ROOM, sys.maxsize)
        self._is_older = bool(self._size and self._post_sentinel(stream))

    def take_coldness(self) -> bool:
        """Whether a plan is probably missing. Making one may fail a capture for good."""
        was_lost, self._was_lost = self._was_lost, False
        return was_lost or (not self._size and bool(self._limit))

    def end(self, graph: GpuGraph | None, stream: Stream) -> Callable[[], str | None] | None:
        """The check that each replay needs, if the graph uses a plan."""
        native, hazard = self._native, None
        least_limit = min(self._size + self._is_older, native.size)
        if graph is not None and (self._size or native.size) and _has_fft(graph):
            if self._is_older:
                hazard, least_limit = self._hazard(None), native.size
            else:  # a younger sentinel shows only a clearing, so the cache must stay short of full
                self._post_sentinel(stream)
                hazard, least_limit = self._hazard(native.size), native.size + 1
        if native.max_size == self._wide_limit:
            native.max_size = max(self._limit, least_limit)
            if least_limit > self._limit:
                self._raised_limit = least_limit
        return hazard

    def _hazard(self, size: int | None) -> Callable[[], str | None]:
        device, native, sentinel = self._device, self._native, self._sentinel or {}
        is_lost = False

        def hazard() -> str | None:
            nonlocal is_lost
            if not is_lost and (
                memory.is_any_freed(device, sentinel)
                or (size is not None and not size <= native.size < native.max_size)
            ):
                is_lost = self._was_lost = True
            return LOST if is_lost else None

        return hazard

    def _post_sentinel(self, stream: Stream) -> bool:
        """Whether there now is one. It must never be used again, or it would become young."""
        if self._sentinel is None or memory.is_any_freed(self._device, self._sentinel):
            tables = (tables_of_new_plan(self._device, stream, n) for n in _SENTINEL_LENGTHS)
            try:
                self._sentinel = next(filter(None, tables), {})
            except RuntimeError:  # such as no memory
                self._sentinel = None
        return bool(self._sentinel)


@functools.cache
def cache_of(device: GpuDevice) -> PlanCache:
    return PlanCache(device, torch.backends.cuda.cufft_plan_cache[device.index])


def _has_fft(graph: GpuGraph) -> bool:
    return any(map(_FFT_KERNEL.search, graph.kernel_names()))


def tables_of_new_plan(device: GpuDevice, stream: Stream, length: int) -> memory.Identities:
    """What its kernels are given that is not PyTorch's memory."""
    with device.relaxed(), briefly_on(stream, device.index):
        place = torch.device("cuda", device.index)
        rows = torch.empty(3, length + _SENTINEL_GAP, dtype=torch.complex64, device=place)
        torch.fft.fft(rows[:, :length])
        device.begin_capture(stream.handle, "relaxed")
        try:
            torch.fft.fft(rows[:, :length])
        finally:
            graph = device.end_capture(stream.handle)
    words = graph.argument_words(lambda name: True)
    graph.close()
    cached = [
        Extent(each["address"], each["address"] + each["total_size"])
        for each in memory.segments(None)
    ]
    cached.append(Extent(rows.data_ptr(), rows.data_ptr() + rows.nbytes))
    tables = {
        device.allocation_id(word): word
        for word in words
        if word in _ADDRESSES and not any(start <= word < stop for start, stop in cached)
    }
    return {word: identity for identity, word in tables.items() if identity is not None}
