"""The stand-in for a module's calls. It lies where `Module.compile` puts its function."""

from __future__ import annotations

import sys
from types import MethodType
from typing import Any

import torch

from unigraph.backend import StandIn
from unigraph_torch import private


class ModuleStandIn(StandIn):
    """Takes the calls of a `torch.nn.Module`, hooks and all."""

    base, slot, plain = torch.nn.Module, private.COMPILED_CALL, private.PLAIN_CALL

    @classmethod
    def suits(cls, module: Any) -> bool:
        is_compiled = type(module).__module__.startswith(("torch._dynamo.", "torch.jit."))
        return not is_compiled and super().suits(module)

    @classmethod
    def suits_method(cls, method: MethodType) -> bool:
        is_pytorchs = str(method.__module__).startswith("torch.")  # as `to`, which calls nothing
        return not is_pytorchs and super().suits_method(method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return getattr(self.module(), self.plain)(*args, **kwargs)
        module = private.called_module(sys._getframe(1))  # a copy of the module may have it too
        return (self.call if module is self.module() else self.call_plainly)(module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
