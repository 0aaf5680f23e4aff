"""How arguments and results are copied, viewed and padded."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from unigraph.driver.layout import Layout
from unigraph.trees import Unwrapped

if TYPE_CHECKING:
    from unigraph.backend.contract import Backend


class Question(NamedTuple):
    """An attribute or a method for which a copy of an array may give another answer."""

    is_as_copy: Callable[[Any], bool]
    """Whether a copy of this array gives the same answer."""
    operands: int = 1
    """How many a call needs, the array included, for its answer to differ."""


class Arrays:
    """The part of `Semantics` that makes arrays like the user's."""

    backend: Backend

    array_questions: Mapping[str, Question] = MappingProxyType({})
    """What code can ask that tells an argument from its copy, by name. It is then used in place."""
    address_names: tuple[str, ...] = ("data_ptr", "ptr")
    """The attributes and methods that give an array's address, or compare two arrays' addresses."""

    def restorer(self, array: Any) -> Callable[[], None]:
        """For `explain`: puts back all that can change about an array, but for its contents."""
        return lambda: None

    def is_parameter(self, array: Any) -> bool:
        return False

    def can_copy(self, array: Any) -> bool:
        """Whether `empty` and a copy of its memory make an array that behaves the same."""
        return True

    def is_wrapper(self, value: object) -> bool:
        """Whether a value is an array with no memory, whose operators work on those it holds."""
        return False

    def unwrap(self, wrapper: Any) -> Unwrapped:
        """Take a wrapper apart. A `TypeError` says why not, as in "needs gradients"."""
        raise NotImplementedError

    def has_loose_size(self, values: Collection[object]) -> bool:
        """Return whether one of the values is a ragged size, and its array is not among them.

        Such a size equals only that of the very same array, and so tells it from a copy.
        """
        return False

    def mode_for(self, array: Any) -> Callable[[], AbstractContextManager[object]] | None:
        """Return the mode in which new arrays are of this one's kind. None for the present one."""
        return None

    def view(self, base: Any, layout: Layout) -> Any:
        """Another array over `base`'s storage."""
        from unigraph.backend.array import Array

        return self.backend.adopt(Array(self.backend, layout, self.backend.storage(base)))

    def padded(self, array: Any, shape: tuple[int, ...], fill: float) -> Any:
        """A larger array that starts with this one; None to let the core make it."""
        return None

    def compact(self, array: Any) -> Any:
        """Return a copy without gaps, with its axes in the same order; or None, for the core's.

        The array may be NumPy's, as the result of a host read is.
        """
        return array.copy(order="K") if type(array) is np.ndarray else None

    def row_major_copy(self, array: Any) -> Any:
        """Return a row-major copy that gradients pass through.

        With None, the core makes one that they do not.
        """
        return None
