"""Diverts the calls of Paddle's layers, hooks and all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from unigraph.backend import Diverter
from unigraph_paddle import private


class _LayerDiverter(Diverter):
    def route_of(self, module: Any) -> Callable[..., Any] | None:
        """Leave alone the calls with which `to_static` builds a program."""
        return super().route_of(module) if paddle.in_dynamic_mode() else None


def diverter() -> Diverter | None:
    base, call = paddle.nn.Layer, paddle.nn.Layer.__call__
    if not Diverter.can_divert(call, "paddle"):
        return None
    if private.is_simulated_layer_call(call):
        return _LayerDiverter(base, call, private.diverted_call)
    return _LayerDiverter(base, call)
