"""Diverts the calls of Paddle's layers, hooks and all."""

from __future__ import annotations

import paddle

from unigraph.backend import Diverter


def diverter() -> Diverter | None:
    call = paddle.nn.Layer.__call__
    return Diverter(paddle.nn.Layer, call) if Diverter.can_divert(call, "paddle") else None
