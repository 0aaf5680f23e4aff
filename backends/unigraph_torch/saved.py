"""What a tape has saved for its backward, and how later writes by the caller reach that.

A tape reads parameters in place, and arguments and results from memory of its own. Eager reads the
caller's tensors. So before each backward, the tape's memory is given their present values, which a
write through `.data` may have changed. Any other write raises a tensor's version, and then is an
error for the node that reads that tensor. A parameter whose `.data` has been rebound is read from
its new memory, by a backward that runs eagerly.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from operator import ne
from typing import Any

import torch

from unigraph.backend import Extent
from unigraph_torch import private
from unigraph_torch.seeds import for_backward

Tensor = torch.Tensor

MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: an argument, a result or a parameter of a graphed function."
)


_borrowed: weakref.WeakSet[Any] = weakref.WeakSet()
"""The storages of results that later replays overwrite, which eager's calls would not do."""


def note_borrowed(tensor: Tensor) -> None:
    _borrowed.add(tensor.untyped_storage())


class Saved:
    """The hooks on a tape's saved tensors. The graph holds them, so they must not hold the tape."""

    def __init__(self) -> None:
        self.is_empty = True
        self.replays = 0
        self.stand_ins: Sequence[Tensor] = ()
        self.casts: dict[Any, torch.dtype] = {}
        """The nodes of the stand-ins' casts in autocast's cache, while the tape is recorded."""
        self._addresses: set[int] = set()
        self._written: Sequence[Extent] = ()
        self._sources: dict[int, int] = {}  # the id of each saved tensor, by that of its alias
        self._rebound: dict[int, Tensor] = {}

    def pack(self, tensor: Tensor) -> Tensor:
        self.note(tensor)
        self.is_empty = False
        alias = tensor.detach()
        self._sources[id(alias)] = id(tensor)
        return alias

    def unpack(self, tensor: Tensor) -> Tensor:
        if self._written and tensor in self and any(map(_extent(tensor).overlaps, self._written)):
            raise RuntimeError(MODIFIED)
        # A node that has saved a view of a parameter keeps the old memory in eager too.
        if self._rebound and (source := self._sources.get(id(tensor))) in self._rebound:
            tensor = self._rebound[source].detach()
        return for_backward(tensor)

    def note(self, tensor: Tensor) -> None:
        """Remember that the backward reads a tensor's storage."""
        self._addresses.add(_address(tensor))
        self._addresses.discard(0)

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Tensor) and _address(value) in self._addresses

    @contextmanager
    def after(self, written: Sequence[Tensor], rebound: Sequence[Tensor]) -> Iterator[None]:
        """Make it an error to read the `written` tensors, and read the `rebound` as they are."""
        self._written, self._rebound = list(map(_extent, written)), {id(e): e for e in rebound}
        try:
            yield
        finally:
            self._written, self._rebound = (), {}


class Originals:
    """The caller's tensors that the backward of one replay depends on."""

    __slots__ = ("_addresses", "_copies", "_in_place", "_versions")

    def __init__(self, in_place: Sequence[Tensor], copies: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each of the `copies` is one of the tape's tensors, and the caller's with its values."""
        if _borrowed:
            copies = [each for each in copies if each[1].untyped_storage() not in _borrowed]
        self._in_place, self._copies = in_place, copies
        self._versions = self._present_versions()
        self._addresses = list(map(Tensor.data_ptr, in_place))

    def _present_versions(self) -> list[int]:
        return private.versions_of([*self._in_place, *[theirs for _, theirs in self._copies]])

    def reread(self) -> list[Tensor]:
        """Update the tape's copies. Return the tensors of the tape that are of a past version."""
        for own, theirs in self._copies:
            _once(own.data).copy_(_once(theirs.data))
        if (versions := self._present_versions()) == self._versions:
            return []
        read = *self._in_place, *(own for own, _ in self._copies)
        return list(compress(read, map(ne, versions, self._versions)))

    def rebound(self) -> list[Tensor]:
        """Return the tensors that the tape reads in place, and that have other memory by now."""
        if (addresses := list(map(Tensor.data_ptr, self._in_place))) == self._addresses:
            return []
        return list(compress(self._in_place, map(ne, addresses, self._addresses)))


def _once(tensor: Tensor) -> Tensor:
    """Return the view of a broadcast tensor that has each element once, and so can be written."""
    if all(strides := tensor.stride()):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # a sparse or batched one has no storage
        return 0


def _extent(tensor: Tensor) -> Extent:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return Extent(start, start + (last + 1 if tensor.numel() else 0) * tensor.element_size())
