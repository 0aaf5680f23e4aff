"""Diverts the calls of PyTorch's modules, hooks and all."""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch

from unigraph.backend import Diverter
from unigraph_torch import private


class _ModuleDiverter(Diverter):
    def suits(self, module: Any) -> bool:
        is_compiled = type(module).__module__.startswith(("torch._dynamo.", "torch.jit."))
        return (
            not is_compiled and super().suits(module) and not private.is_compiled_in_place(module)
        )

    def suits_method(self, method: MethodType) -> bool:
        is_pytorchs = str(method.__module__).startswith("torch.")  # as `to`, which calls nothing
        return not is_pytorchs and super().suits_method(method)


def diverter() -> Diverter | None:
    call = private.module_call()
    is_known = Diverter.can_divert(call, "torch") and private.is_usual_module_call(call)
    return _ModuleDiverter(torch.nn.Module, call, private.diverted_call) if is_known else None
