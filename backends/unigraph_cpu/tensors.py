"""Records PyTorch's CPU operators as a GPU would record their kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from unigraph.backend import Node
from unigraph.errors import UnsupportedError
from unigraph_cpu import collectives
from unigraph_cpu.host_reads import HostReads
from unigraph_cpu.trials import outline_of, try_out, with_stand_ins
from unigraph_torch import higher_order
from unigraph_torch.dispatch import (
    DispatchMode,
    at_kernel,
    has_python_kernel,
    is_composite,
    is_custom,
    is_operator,
)
from unigraph_torch.operators import (
    host_read_in,
    is_collective,
    map_tensors,
    only_relabels,
    tensors_in,
)
from unigraph_torch.private import alias_of, storage_id, wait_for, without_modes
from unigraph_torch.semantics import TorchSemantics, under_modes
from unigraph_torch.tensors import is_strided, layout_of, storage_of, torch_dtype

if TYPE_CHECKING:
    from unigraph_cpu.backend import CpuBackend

__all__ = ["TorchSemantics", "empty", "layout_of", "recorded", "storage_of"]

aten = torch.ops.aten
_ALLOCATORS = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}


def empty(shape: tuple[int, ...], dtype: str) -> torch.Tensor:
    return torch.empty(shape, dtype=torch_dtype(dtype), device="cpu")


@contextmanager
def recorded(backend: CpuBackend) -> Iterator[None]:
    recorder = _Recorder(backend)
    with recorder.host_reads, recorder:
        yield
    recorder.keep_freed()


def _refuse(backend: CpuBackend, cause: str) -> None:
    """Fail the current stream's capture, if it has one."""
    backend.device(0).refuse_in_capture(backend.stream_handle(0), cause)


class _Recorder(DispatchMode):
    supports_higher_order_operators = True  # to refuse them in words

    def __init__(self, backend: CpuBackend) -> None:
        super().__init__()
        self._backend = backend
        self._device = backend.device(0)
        self._seed = torch.initial_seed()
        self._in_pool: set[int] = set()
        self._outside: list[tuple[torch.Tensor, int]] = []  # stand-ins, and their storages' sizes
        self.refuse = partial(_refuse, backend)
        self.host_reads = HostReads(self.refuse)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Compiled host code cannot be recorded, so its operators must run.
        return higher_order.is_being_called()

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        stream = self._backend.stream_handle(0)
        if not is_operator(func):
            self.refuse(f"{func} runs code that cannot be recorded")
            return func(*args, **kwargs)
        if stream not in self._device.captures:
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:
            func = aten.clone.default  # host data, which later operators must not write to
        if is_composite(func, "cpu"):
            return self.in_parts(func, args, kwargs)
        if is_custom(func) and has_python_kernel(func, "cpu"):
            return self.in_cpu_kernel(func, args, kwargs)  # as on a GPU, no replay runs its Python
        # Autograd's zeros have no memory. Real ones would turn an infinite factor into NaN.
        if only_relabels(func) or func is aten._efficientzerotensor.default:
            return func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and torch.initial_seed() != self._seed:
            self.refuse("the random generator was given a new seed")
        if cause := host_read_in(func, args, kwargs):
            self.refuse(cause)
        given = tensors_in((args, kwargs))
        if not given and str(kwargs.get("device")) == "meta":  # its result has no memory to fill
            return func(*args, **kwargs)
        if not all(each.is_cpu and is_strided(each) for each in given):
            self.refuse(f"{func} was given a sparse, nested or non-CPU tensor")
        if func.namespace == "c10d":
            work = partial(collectives.replay, func, with_stand_ins(self._fixed, args, kwargs))
            self._device.submit(stream, Node("kernel", str(func)), work)
            return collectives.recorded_result(func, args)
        if func is aten.empty.memory_format and "empty" not in (self.host_reads.running or "empty"):
            # C++ may fill it on the host, as `ctc_loss` does, so it needs memory of its own.
            own = func(*args, **kwargs).zero_()
            self._device.hold(stream, own.untyped_storage())
            return own
        result, fresh = self._results_of(func, args, kwargs)
        if func.overloadpacket not in _ALLOCATORS and tensors_in((given, result)):
            operands = with_stand_ins(self._fixed, args, kwargs)
            targets = [None if each is None else self._fixed(each) for each in fresh]
            work = partial(_replay, func, operands, targets, outline_of(result), _modes_of(func))
            self._device.submit(stream, Node("kernel", str(func)), work)
        return result

    def _results_of(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
        """Tensors shaped as the operator's results, and which are new. Nothing is changed."""
        trial, originals = try_out(func, args, kwargs, self._in_pool)
        if not all(map(is_strided, tensors_in(trial))):
            self.refuse(f"{func} gives a sparse or nested tensor")
        fresh: list[Any] = []

        def real(tensor: torch.Tensor) -> torch.Tensor:
            original = originals.get(id(tensor), (None, None))[1]
            if original is not None and original.shape != tensor.shape:
                original.resize_(tensor.shape)  # as out= does
            fresh.append(self._allocate(tensor) if original is None else None)
            return fresh[-1] if original is None else original

        return map_tensors(real, trial), fresh

    def _allocate(self, model: torch.Tensor) -> torch.Tensor:
        steps = zip(model.shape, model.stride(), strict=True)
        count = 1 + sum((size - 1) * stride for size, stride in steps) if model.numel() else 0
        if not count:
            return torch.empty_strided(model.shape, model.stride(), dtype=model.dtype, device="cpu")
        (start, stop), block = self._backend.allocate(count * model.element_size(), 0)
        self._in_pool.add(start)
        tensor = torch.empty(0, dtype=model.dtype, device="cpu")
        return tensor.set_(_storage_at(start, stop, block), 0, model.shape, model.stride())

    def _fixed(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's present memory. The pool's is not held, so that it can be reused."""
        (start, stop), storage = storage_of(tensor)
        if start in self._in_pool:
            return alias_of(tensor, _storage_at(start, stop))
        self._outside.append((alias_of(tensor, storage), stop - start))
        return self._outside[-1][0]

    def keep_freed(self) -> None:
        """Give the graph memory in place of each storage that the capture has resized to nothing.

        On a GPU that memory came from the pool, and the graph still has it.
        """
        spares: dict[int, torch.UntypedStorage] = {}
        with without_modes():
            for alias, size in self._outside:
                if size and not alias.untyped_storage().nbytes():
                    spare = spares.setdefault(storage_id(alias), torch.UntypedStorage(0))
                    alias.data = alias_of(alias, spare.resize_(max(size, spare.nbytes())))


def _storage_at(start: int, stop: int, owner: object = None) -> torch.UntypedStorage:
    buffer: Any = (ctypes.c_char * (stop - start)).from_address(start)
    buffer.owner = owner
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def _modes_of(func: Any) -> tuple[Any, ...]:
    """Return the modes on which an operator's kernel may depend.

    PyTorch's own kernels ask only for gradients, as an RNN does before it gives a workspace.
    """
    is_inference = torch.is_inference_mode_enabled() or not is_custom(func)
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), is_inference, *autocast


def _replay(
    func: Any, operands: Any, targets: list[torch.Tensor | None], outline: object, modes: Any
) -> None:
    args, kwargs = operands
    with under_modes("cpu", modes), at_kernel(func):
        result = func(*args, **kwargs)
    if outline_of(result) != outline:
        raise UnsupportedError(
            f"{func} gives a size or a number that depends on a tensor's values, which a graph "
            "cannot follow. Move it out of the capture, or into a ug.eager function."
        )
    with torch.inference_mode():
        if is_collective(func):
            wait_for(result)
        for target, value in zip(targets, tensors_in(result), strict=True):
            if target is not None:
                target.copy_(value)
