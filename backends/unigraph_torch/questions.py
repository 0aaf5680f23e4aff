"""What code can ask of a tensor that a copy of it, in a capture, may answer otherwise."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

import torch

from unigraph.backend import Question
from unigraph_torch import private


def _starts_its_storage(array: Any) -> bool:
    return not isinstance(array, torch.Tensor) or not array.storage_offset()


def _fills_its_storage(array: Any) -> bool:
    return not isinstance(array, torch.Tensor) or array.untyped_storage().nbytes() == array.nbytes


def _is_no_view(array: Any) -> bool:
    """A copy that is not contiguous is itself made as a view."""
    is_tensor = isinstance(array, torch.Tensor)
    return not is_tensor or (array.is_contiguous() and not private.is_view(array))


QUESTIONS = MappingProxyType(
    {
        "storage_offset": Question(_starts_its_storage),
        # Their fourth operand is an offset from the start of the storage.
        **dict.fromkeys(("as_strided", "as_strided_copy"), Question(_starts_its_storage, 4)),
        **dict.fromkeys(("untyped_storage", "storage"), Question(_fills_its_storage)),
        **dict.fromkeys(private.VIEW_QUESTIONS, Question(_is_no_view)),
    }
)
