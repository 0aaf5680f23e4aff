"""The stand-in for a layer's calls. It takes the place of `forward`, so hooks run around it."""

from __future__ import annotations

from types import MethodType
from typing import Any

import paddle

from unigraph.backend import StandIn


class LayerStandIn(StandIn):
    """Takes the calls of a `paddle.nn.Layer`, and otherwise passes for its bound `forward`."""

    base, slot, plain = paddle.nn.Layer, "forward", "forward"

    @classmethod
    def suits_method(cls, method: MethodType) -> bool:
        return False  # the wrapper would run the layer's hooks a second time

    def entries(self) -> dict[str, Any]:
        return {self.slot: self, "__getstate__": self._state}

    def _state(self) -> Any:
        """Return the layer's state for a copy or a pickle, which must not have the stand-in."""
        kind: Any = type(layer := self.module())
        state, own = kind.__getstate__(layer), self.entries()
        if not isinstance(state, dict):
            return state
        return {name: each for name, each in state.items() if name not in own or each != own[name]}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.module(), args, kwargs)

    @property
    def __wrapped__(self) -> MethodType:
        return MethodType(self.plain_function(layer := self.module()), layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)
