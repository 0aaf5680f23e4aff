"""Carries a resumed call's edits over to the copies that its replay has given to host calls.

After `queue.put(item)`, a branch that the graph does not have may go on to change `item`.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from unigraph import trees
from unigraph.backend import Backend
from unigraph.runner.replay.host_calls import HostCall, MadeArguments
from unigraph.runner.replay.kept_containers import Contents


class KeptCopies:
    """Pairs the copies that host calls have kept with the resumed call's own objects."""

    def __init__(self, backend: Backend, state: Container[int]) -> None:
        self._backend, self._state = backend, state
        self._containers: list[tuple[Any, Any, Contents]] = []
        self._arrays: list[tuple[Any, Any, object]] = []

    def pair(self, given: MadeArguments, remade: HostCall) -> None:
        """Take what a replay has given for what the resumed call would have given."""
        flattener, version = trees.Flattener(self._state), self._backend.semantics.version
        flattener.add(given.arguments)
        for kept, own in zip(flattener.containers, remade.containers, strict=False):
            self._containers.append((kept, own, Contents.of(own)))
        for kept, own in zip(given.leaves, remade.leaves, strict=False):
            if kept is not own and self._backend.owns(own):
                self._arrays.append((kept, own, version(own)))

    def update(self) -> None:
        """Copy whatever the resumed call has changed since."""
        backend = self._backend
        for kept, own, contents in self._containers:
            if not contents.are_in(own):
                trees.set_contents(kept, *trees.contents(own))
        for kept, own, version in self._arrays:
            if backend.semantics.version(own) != version:
                target, source = backend.layout(kept), backend.layout(own)
                stream = backend.stream_handle(source.device)
                backend.device(source.device).copy(target, source, stream)
