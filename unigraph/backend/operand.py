"""An array together with what the core asks about it, worked out once."""

from __future__ import annotations

from typing import Any, NamedTuple

from unigraph.backend.array import Array
from unigraph.backend.contract import Backend, Storage
from unigraph.backend.registry import backend_of
from unigraph.driver.layout import Layout


class Operand(NamedTuple):
    array: Any
    backend: Backend
    layout: Layout

    @classmethod
    def of(cls, array: Any) -> Operand:
        if isinstance(array, Array):  # which can stand for any backend's memory
            return cls(array, array.backend, array.layout)
        backend = backend_of(array)
        return cls(array, backend, backend.layout(array))

    @property
    def storage(self) -> Storage:
        array = self.array
        return array.storage if isinstance(array, Array) else self.backend.storage(array)


class FixedOperand(Operand):
    """For the length of one operator, which asks for the storage many times."""

    storage: Storage = None  # type: ignore[assignment]

    @classmethod
    def of(cls, array: Any) -> Operand:
        if isinstance(array, Array):
            operand = cls(array, array.backend, array.layout)
            operand.storage = array.storage
        else:
            backend = backend_of(array)
            operand = cls(array, backend, backend.layout(array))
            operand.storage = backend.storage(array)
        return operand
