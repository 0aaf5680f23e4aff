"""Corrects where a rehearsal's function mode is active, by means of a profile hook.

PyTorch turns a mode off inside each function that the mode sees, and so also in the gradient hooks
and Python kernels which that function calls. Those need it.

And under any mode `has_torch_function` says yes, so `nn.MultiheadAttention` and the transformer
encoder leave their fast paths. Their other paths round differently, and give other values for
padded rows. Those must not notice it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

from torch.overrides import has_torch_function

from unigraph.location import is_standard
from unigraph_torch.private import function_modes

FRAMEWORK_MODULES = ("torch.", "unigraph.", "unigraph_")


def can_hook() -> bool:
    """Whether the profile hook is free. One written in C could not be put back afterwards."""
    return sys.getprofile() is None or callable(sys.getprofile())


@contextmanager
def active_in_callbacks(mode: Any) -> Iterator[None]:
    """Enter the mode around any code but PyTorch's and unigraph's that the block calls."""
    previous, outermost = sys.getprofile(), None

    def hook(frame: FrameType, event: Any, argument: Any) -> None:
        nonlocal outermost
        if previous:
            previous(frame, event, argument)
        if event == "call" and not outermost:
            module = frame.f_globals.get("__name__")
            if not (f"{module}.".startswith(FRAMEWORK_MODULES) or is_standard(module)):
                outermost = frame
                mode.__enter__()
        elif event == "return" and frame is outermost:
            outermost = None
            mode.__exit__(None, None, None)

    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(previous)


def asks_for_modes(code: CodeType) -> bool:
    """Whether the code calls `torch.overrides.has_torch_function`, as those modules do."""
    return "has_torch_function" in code.co_names and "overrides" in code.co_names


def hide_modes_from(frame: FrameType) -> None:
    """Leave unigraph's modes for the length of that call, whenever the running frame makes it."""
    hook = sys.getprofile()
    if not (isinstance(hook, _Hiding) and hook.frame is frame):
        sys.setprofile(_Hiding(frame, hook))


class _Hiding:
    def __init__(self, frame: FrameType, previous: Any) -> None:
        self.frame, self._previous = frame, previous
        self._hidden: list[Any] = []

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if frame is self.frame and event == "return":
            sys.setprofile(self._previous)
        elif frame is self.frame and argument is has_torch_function:
            if event == "c_call":
                self._hidden = list(takewhile(_is_ours, reversed(function_modes())))
                for mode in self._hidden:
                    mode.__exit__(None, None, None)
            while event != "c_call" and self._hidden:
                self._hidden.pop().__enter__()
        if self._previous:
            self._previous(frame, event, argument)


def _is_ours(mode: object) -> bool:
    return type(mode).__module__.startswith("unigraph_")
