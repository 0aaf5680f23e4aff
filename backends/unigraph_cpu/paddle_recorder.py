"""Records Paddle's CPU operators as a GPU would record their kernels.

In a capture an operator does not run. It returns tensors of the right layouts in the graph's pool,
and leaves a node that runs it at each replay, on the memory that its operands have now.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import paddle

from unigraph.backend import Array, Layout, Node
from unigraph.errors import UnsupportedError
from unigraph_cpu.paddle_trials import Result, Trial, block_of, try_out
from unigraph_paddle import private, stand_ins, steps
from unigraph_paddle.tensors import (
    layout_of,
    map_tensors,
    place_of,
    storage_of,
    tensors_in,
    view_of,
)

if TYPE_CHECKING:
    from unigraph_cpu.paddle_backend import PaddleRehearsal

_ALLOCATORS = ("empty", "empty_like")
_RELABELLERS = ("flatten_", "reshape_", "squeeze_", "transpose_", "unsqueeze_")
_SHAPE_TAKERS = ("expand_as", "broadcast_tensors")  # views that need only the others' shapes
_SHAPES = ("shape", "shape64")  # a GPU build returns these on the host, where they may be read


class Recorder:
    """The handler of one capture's operators."""

    def __init__(self, backend: PaddleRehearsal) -> None:
        self._backend, self._device = backend, backend.device(0)
        self._in_pool: set[int] = set()
        self._constants: dict[int, str] = {}
        """The blocks whose values are known in the capture, with the operator that filled each."""

    def is_recording(self) -> bool:
        return self._backend.stream_handle(0) in self._device.captures

    def handle(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_recording() or (name == "__init__" and len(args) + len(kwargs) == 1):
            return operator(*args, **kwargs)
        if name in private.HOST_READS:
            if not self._is_shape(args[0]):
                self._refuse("a tensor was read on the host")
            return operator(*args, **kwargs)
        if name in private.UPLOADS or _among((args, kwargs), np.ndarray):
            self._refuse("host data was uploaded")
        if name in private.OPAQUE:
            self._refuse(f"{name} runs code that cannot be rehearsed")
        operands = list({id(each): each for each in tensors_in((args, kwargs))}.values())
        self._require_plain(name, operands)
        # Numbers stand for the tensors, since a node must not keep the pool's memory allocated.
        numbers = {id(each): _Operand(at) for at, each in enumerate(operands)}
        run = partial(_run, operator, map_tensors(lambda each: numbers[id(each)], (args, kwargs)))
        trial = try_out(name, run, operands, self._constants)
        if trial is None or not all(map(self._is_shape, tensors_in(_among(args, slice)))):
            self._refuse(f"{name} needs the values of a tensor on the host")
        self._require_plain(name, tensors_in(trial.value))
        if self._only_relabels(name, trial, operands):
            return operator(*args, **kwargs)
        if trial.relabels_operand:
            self._refuse(f"{name} gives a tensor other memory or another layout")
        if trial.draws and name != "dropout" and not steps.is_feeding():
            self._refuse(f"{name} draws random numbers, which every replay on a GPU would repeat")
        return self._record(name, run, operands, trial)

    def allocate(self, layout: Layout) -> Any:
        """Return a new tensor in the pool, with the shape, strides and dtype of `layout`."""
        storage = self._backend.allocate(layout.extent.stop - layout.extent.start, 0)
        start = storage.extent.start
        self._in_pool.add(start)
        self._constants.pop(start, None)
        return self._backend.adopt(Array(self._backend, layout._replace(address=start), storage))

    def _refuse(self, cause: str) -> NoReturn:
        self._device.refuse_in_capture(self._backend.stream_handle(0), cause)
        raise AssertionError("The stream is being captured, so the device has raised.")

    def _require_plain(self, name: str, tensors: list[Any]) -> None:
        if not all(each.is_dense() and not place_of(each).is_gpu_place() for each in tensors):
            self._refuse(f"{name} works on a sparse, distributed or GPU tensor")

    def _is_shape(self, tensor: Any) -> bool:
        return self._constants.get(block_of(tensor)) in _SHAPES

    def _only_relabels(self, name: str, trial: Trial, operands: list[Any]) -> bool:
        """Return whether the operator only gives views, and so needs no node."""
        if name.endswith("_") and not name.endswith("__"):
            is_view = name in _RELABELLERS and not trial.moves_operand
        else:
            views = [each.operand is not None and not each.is_operand for each in trial.results]
            is_view = bool(views) and all(views)
        if is_view and name not in _SHAPE_TAKERS and not all(map(self._is_shape, operands[1:])):
            self._refuse(f"{name} needs the values of a tensor on the host")
        return is_view

    def _record(self, name: str, run: Any, operands: list[Any], trial: Trial) -> Any:
        is_tracked = paddle.is_grad_enabled() and not all(each.stop_gradient for each in operands)
        made = [
            self._result(result, tried, operands, is_tracked)
            for result, tried in zip(trial.results, tensors_in(trial.value), strict=True)
        ]
        targets = [
            layout_of(tensor) if result.operand is None else None
            for result, tensor in zip(trial.results, made, strict=True)
        ]
        is_constant = name == "full" and not steps.is_feeding()
        if name in _SHAPES or (is_constant and all(map(self._is_shape, operands))):
            _store(name, targets, trial.value)
            self._constants.update((block_of(each), name) for each in made)
        elif not any(targets):  # it works in place
            for each in operands:
                self._constants.pop(block_of(each), None)
        if name not in _ALLOCATORS:
            fixed = list(map(self._fixed, operands))
            work = partial(_replay, name, run, fixed, targets)
            self._device.submit(self._backend.stream_handle(0), Node("kernel", name), work)
        remaining = iter(made)
        return map_tensors(lambda _: next(remaining), trial.value)

    def _result(self, result: Result, tried: Any, operands: list[Any], is_tracked: bool) -> Any:
        layout = result.layout
        if result.operand is None:
            tensor = self.allocate(layout) if layout.nbytes else tried
        elif result.is_operand:
            tensor = operands[result.operand]
        else:
            base = operands[result.operand]
            tensor = view_of(base, layout._replace(address=base.data_ptr() + layout.address))
        if is_tracked and ("float" in layout.dtype or "complex" in layout.dtype):
            tensor.stop_gradient = False
        return tensor

    def _fixed(self, tensor: Any) -> Any:
        """Return a tensor over the present memory. The pool's is not held, so it can be reused."""
        layout, storage = layout_of(tensor), storage_of(tensor)
        if not layout.address:
            return tensor
        if storage.extent.start in self._in_pool:
            storage = storage._replace(owner=None)
        return self._backend.adopt(Array(self._backend, layout, storage))


class _Operand(int):
    """Stands for a tensor among an operator's arguments."""


def _among(arguments: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    map_tensors(found.append, arguments, kind)
    return found


def _run(operator: Any, arguments: Any, operands: list[Any]) -> Any:
    args, kwargs = map_tensors(operands.__getitem__, arguments, _Operand)
    return operator(*args, **kwargs)


def _store(name: str, targets: list[Layout | None], value: Any) -> None:
    for target, tensor in zip(targets, tensors_in(value), strict=True):
        if target is None:
            continue
        layout = layout_of(tensor)
        if (layout.shape, layout.dtype) != (target.shape, target.dtype):
            raise UnsupportedError(
                f"{name} gave the shape {layout.shape} in a replay, and {target.shape} in the "
                "capture: it depends on the values of a tensor. Move it out of the capture."
            )
        if target.nbytes:
            np.copyto(target.host_view(), layout.host_view())


def _replay(
    name: str, run: Callable[[list[Any]], Any], operands: list[Any], targets: list[Layout | None]
) -> None:
    with stand_ins.bypassed(), paddle.no_grad():
        _store(name, targets, run(operands))
