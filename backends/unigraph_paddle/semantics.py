"""What `graphed` has to know about Paddle. It has no way to tell what an operator writes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import paddle

from unigraph.backend import Cell, Host, Layout, Observer, Semantics
from unigraph_paddle import private, reads, stand_ins
from unigraph_paddle.generators import Generators
from unigraph_paddle.tensors import layout_of, view_of
from unigraph_paddle.watcher import Watcher

_EFFECTFUL = (
    *("paddle.framework.io.", "paddle.hapi.hub.", "paddle.vision.ops.read_file."),
    *("paddle.framework.random.", "paddle.device.manual_seed", "paddle.device.cuda.manual_seed"),
)


class PaddleSemantics(Semantics):
    machinery = ("paddle.base.", "paddle.device.", "paddle.framework.")
    effectful = MappingProxyType(dict.fromkeys(_EFFECTFUL))
    native_packages = ("paddle",)

    @contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        watcher = None
        if observer.host and stand_ins.pass_self_test():
            generators = self.generators(self.backend.current_device())
            watcher = Watcher(self.backend, observer, generators)
        with (
            stand_ins.guarded_call(),
            self.intercepting(),
            stand_ins.watched(watcher) if watcher else nullcontext(),
        ):
            yield

    def intercepting(self) -> AbstractContextManager[object]:
        """Surrounds a watched call, for a subclass that has to stand in for its operators."""
        return nullcontext()

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        with stand_ins.lifted(), stand_ins.past_watcher():
            yield

    def generators(self, device: int) -> Generators:
        return Generators.of(private.gpu_generator(device), private.host_generator())

    def tracer_members(self, host: Host) -> Mapping[str, object]:
        # The stand-ins find tracers. Any member makes `tracer * tensor` defer to the tensor.
        return {"defers_to_paddle": True} if stand_ins.pass_self_test() else {}

    def reads_item(self, function: Callable[..., Any]) -> bool:
        return reads.is_item(function)

    def scalar_of(self, array: Any, function: Callable[..., Any]) -> Any:
        return array.item() if reads.takes_item(function, array) else None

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
        seed = Cell("the main program's random_seed", _program_seed)  # which dropout goes by
        return [*self.generators(device).cells(), seed]

    def cells_of(self, value: Any) -> list[Cell]:
        if issubclass(type(value), paddle.Tensor) and not value.stop_gradient and value.is_leaf:
            return [Cell(".grad", partial(_gradient_layout, value), None, "gradient")]
        return []

    def host_view(self, value: Any) -> np.ndarray[Any, Any] | None:
        if type(value) is np.ndarray:  # as `numpy()` gives
            return value
        return layout_of(value).host_view(value) if issubclass(type(value), paddle.Tensor) else None

    def is_parameter(self, array: Any) -> bool:
        return bool(array.persistable and hasattr(array, "trainable"))

    def view(self, base: Any, layout: Layout) -> Any:
        return view_of(base, layout)

    def gradients_enabled(self) -> bool:
        return bool(paddle.is_grad_enabled())

    def requires_gradient(self, array: Any) -> bool:
        return not array.stop_gradient

    def uses_gradients(self, value: object) -> bool:
        return issubclass(type(value), paddle.optimizer.Optimizer)


def _program_seed() -> object:
    return paddle.static.default_main_program().random_seed


def _gradient_layout(tensor: Any) -> tuple[object, ...] | None:
    return None if tensor.grad is None else tuple(layout_of(tensor.grad))
