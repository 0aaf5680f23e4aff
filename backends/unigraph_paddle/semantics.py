"""What `graphed` has to know about Paddle. Its operators cannot be watched."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import paddle

from unigraph.backend import Cell, Layout, Observer, Semantics
from unigraph_paddle import private, stand_ins
from unigraph_paddle.tensors import layout_of, view_of


class _GeneratorState:
    """A generator's state, which equals another that would give the same draws."""

    def __init__(self, generator: Any) -> None:
        self.state = generator.get_state()
        self._text = private.state_text(self.state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _GeneratorState) and self._text == other._text


class PaddleSemantics(Semantics):
    machinery = ("paddle.base.", "paddle.device.", "paddle.framework.")
    effectful = MappingProxyType(
        dict.fromkeys(("paddle.framework.io.", "paddle.hapi.hub.", "paddle.vision.ops.read_file."))
    )
    native_packages = ("paddle",)

    @contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        with stand_ins.guarded_call(), self.intercepting():
            yield

    def intercepting(self) -> AbstractContextManager[object]:
        """Surrounds a watched call, for a subclass that has to stand in for its operators."""
        return nullcontext()

    def unwatched(self) -> AbstractContextManager[object]:
        return stand_ins.lifted()

    def generators(self, device: int) -> list[Any]:
        return [private.host_generator(), private.gpu_generator(device)]

    def modes(self) -> Hashable:
        return self.local_modes(), self.fixed_modes()

    def local_modes(self) -> Hashable:
        return bool(paddle.is_grad_enabled())

    def under(self, modes: Any) -> AbstractContextManager[object]:
        return paddle.set_grad_enabled(modes)  # type: ignore[no-any-return]

    def fixed_modes(self) -> Hashable:
        return paddle.get_default_dtype(), private.amp_state(), private.kernel_switches()

    def holders(self, array: Any) -> int:
        return sys.getrefcount(array)  # Paddle does not count views

    def fingerprint(self, array: Any) -> Hashable:
        return layout_of(array), array.stop_gradient

    def global_cells(self, device: int) -> list[Cell]:
        # Most of Paddle's random operators repeat in a replay, so its GPU generator may not move.
        return [
            Cell(
                "Paddle's random generator",
                partial(_GeneratorState, generator),
                partial(_set_state, generator),
                "host_random",
            )
            for generator in self.generators(device)
        ]

    def cells_of(self, value: Any) -> list[Cell]:
        if isinstance(value, paddle.Tensor) and not value.stop_gradient and value.is_leaf:
            return [Cell(".grad", partial(_gradient_layout, value), None, "gradient")]
        return []

    def host_view(self, value: Any) -> np.ndarray[Any, Any] | None:
        return layout_of(value).host_view(value) if isinstance(value, paddle.Tensor) else None

    def is_parameter(self, array: Any) -> bool:
        return bool(array.persistable and hasattr(array, "trainable"))

    def view(self, base: Any, layout: Layout) -> Any:
        return view_of(base, layout)

    def gradients_enabled(self) -> bool:
        return bool(paddle.is_grad_enabled())

    def requires_gradient(self, array: Any) -> bool:
        return not array.stop_gradient

    def uses_gradients(self, value: object) -> bool:
        return isinstance(value, paddle.optimizer.Optimizer)


def _set_state(generator: Any, saved: _GeneratorState) -> None:
    generator.set_state(saved.state)


def _gradient_layout(tensor: Any) -> tuple[object, ...] | None:
    return None if tensor.grad is None else tuple(layout_of(tensor.grad))
