"""Refuses the ways in which host code reaches a tensor's memory without calling an operator.

A recorded tensor has no values until a replay. On a GPU the host cannot reach its memory at all.
Here it can, and would read values that mean nothing, or write where no replay would.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unigraph_cpu import mode_scope
from unigraph_torch.dispatch import is_custom_call
from unigraph_torch.host_traffic import undispatched_read

_ON_THE_HOST = {"apply_", "map_", "map2_", "share_memory_", "__reduce_ex__"}
_PACKING = {"_pack_padded_sequence", "_pad_packed_sequence"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_EXPORTS = {"untyped_storage", "storage", "__dlpack__"}
_UNDISPATCHED = {"byteswap", "resize_"}  # the methods of a storage that call no operator
_SERIALIZERS = ("torch._tensor.", "torch.serialization.", "torch.multiprocessing.")
_BACKWARDS = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_FORWARDERS = {"__torch_function__", "handle_torch_function", *_EXPORTS}


class HostReads(TorchFunctionMode):
    def __init__(self, refuse: Callable[[str], None]) -> None:
        """`refuse` is given a cause. It raises if the caller's work is being recorded."""
        super().__init__()
        self._refuse = refuse
        self.running: str | None = None
        """The name of the innermost function of PyTorch's that Python has called, if any."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # as torch.cond makes it
            return func(*args, **kwargs)
        name, caller = getattr(func, "__name__", ""), _caller()
        if _reads_values(name, (*args, *kwargs.values())):
            self._refuse(f"{name} reads a tensor on the host")
        if name in _EXPORTS and _may_use_memory(name, caller):
            self._refuse(f"{name} hands a tensor's memory to host code")
        outer, self.running = self.running, name
        try:
            return self._call(func, args, kwargs, caller)
        finally:
            self.running = outer

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> Any:
        asks = mode_scope.asks_for_modes(caller.f_code)
        calls_back = func in _BACKWARDS or is_custom_call(func)
        if (asks or calls_back) and not mode_scope.can_hook():
            self._refuse("a profiler has the hook with which the cpu backend follows this code")
        elif calls_back:
            with mode_scope.active_in_callbacks(self):
                return func(*args, **kwargs)
        elif asks:
            mode_scope.hide_modes_from(caller)
        return func(*args, **kwargs)


def _caller() -> FrameType:
    """The frame that made the call which a mode is handling."""
    frame = sys._getframe(1)
    while frame.f_code.co_name in _FORWARDERS and frame.f_back:
        frame = frame.f_back
    return frame


def _reads_values(name: str, args: tuple[Any, ...]) -> bool:
    if name in _RECURRENT:  # a packed sequence has its batch sizes in the place of the state
        return isinstance(args[1], torch.Tensor) and args[1].dtype is torch.int64
    if name in _ON_THE_HOST or name in _PACKING:
        return True
    return bool(undispatched_read(name, args))


def _may_use_memory(name: str, frame: FrameType) -> bool:
    """Whether the frame, which has asked for a storage or a capsule, may read or write it unseen.

    Outside PyTorch's serializers, a storage's bytes are mostly reached through operators.
    """
    module = f"{frame.f_globals.get('__name__')}."
    if module.startswith(mode_scope.FRAMEWORK_MODULES):
        return module.startswith(_SERIALIZERS)
    return name == "__dlpack__" or not _UNDISPATCHED.isdisjoint(frame.f_code.co_names)
