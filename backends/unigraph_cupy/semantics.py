"""What `graphed` has to know about CuPy. Its operators cannot be watched."""

from __future__ import annotations

import math
import numbers
import re
import sys
import traceback
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import attrgetter, getitem
from types import FrameType, MappingProxyType, SimpleNamespace
from typing import Any

import cupy
import numpy as np

from unigraph.backend import (
    Backend,
    Cell,
    GpuDevice,
    Host,
    KernelCall,
    Layout,
    Observer,
    Question,
    Semantics,
)
from unigraph.fusion import reading
from unigraph.fusion.operation import Operation
from unigraph_cupy import draws, launches, plans, private, reads, self_test, solvers, tracers

_LARGEST_UPLOAD = 16 << 20
_REFUSED_LIBRARY = re.compile(r"calling (cu[A-Z]+) API during stream capture")


class CupySemantics(Semantics):
    machinery = ("cupy.", "cupy_backends.")
    effectful = MappingProxyType(
        dict.fromkeys(("cupy._io.npz.", "cupy._io.text.", *private.STATE_SETTERS))
        | {f"cupy._creation.from_data.{e}.": None for e in ("fromfile", "genfromtxt", "loadtxt")}
    )
    compilers = ("cupy.cuda.compiler.",)
    native_packages = ("cupy", "cupyx", "cupy_backends")
    # A copy that is not contiguous is itself made as a view.
    array_questions = MappingProxyType(
        {"base": Question(lambda array: array.base is None and array.flags.c_contiguous)}
    )
    compiler_options = launches.COMPILER_OPTIONS

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.uploaders = [each.__code__ for each in (cupy.array, cupy.asarray, cupy.asanyarray)]
        self.read_kernel = self._read_kernel
        self._tested: set[int] = set()

    def _read_kernel(self, kernel: KernelCall, device: int) -> Operation | None:
        if device not in self._tested:
            gpu, examples = self.backend.device(device), self_test.examples(self.backend, device)
            assert isinstance(gpu, GpuDevice)
            reading.require_sound(launches.read_kernel, launches.library(), gpu, examples)
            self._tested.add(device)
        return launches.read_kernel(kernel, device)

    def uploads_constant(self, frame: FrameType) -> bool:
        return _host_bytes(frame.f_locals[frame.f_code.co_varnames[0]]) <= _LARGEST_UPLOAD

    def classify(self, error: BaseException, has_gradients: bool) -> tuple[str, str, bool] | None:
        if not (refused := _REFUSED_LIBRARY.search(str(error))):
            return None
        remedy = "Move that call into a ug.eager function, whose results keep their shapes"
        if refused[1] == "cuRAND":
            remedy = "Draw from cupy.random.default_rng(), whose state is on the device"
        return f"CuPy refuses to call {refused[1]} in a capture", remedy, False

    @contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        if observer.capturing:
            phase = tracers.stand_ins.in_place(observer)
        else:
            phase = plans.warming_up(self.backend.current_device())
        with phase, reads.stand_ins.in_place(observer):
            yield

    def splitting(
        self, names: Collection[Any], call: draws.EagerCaller
    ) -> AbstractContextManager[object]:
        return draws.stand_ins.in_place(call)

    def uses_only_arguments(self, function: Callable[..., Any]) -> bool:
        return draws.is_draw(function)

    def wants_call(self, error: BaseException) -> bool:
        # A kernel that is given a tracer raises the first, and a fused function the second.
        modules = (e.f_globals.get("__name__") for e, _ in traceback.walk_tb(error.__traceback__))
        is_cupys = any(str(each).startswith("cupy.") for each in modules)
        is_tracer = is_cupys and isinstance(error, TypeError | AssertionError)
        return is_tracer or bool(_REFUSED_LIBRARY.search(str(error)))

    def in_place_of(self, callee: Any) -> Callable[..., Any] | None:
        return tracers.as_step(callee) or solvers.as_break(callee)

    def tracer_members(self, host: Host) -> Mapping[str, object]:
        return tracers.members(host) if tracers.pass_self_test() else {}

    def with_output(self, function: Callable[..., Any]) -> Callable[..., Any] | None:
        return tracers.with_output(function)

    def reads_item(self, function: Callable[..., Any]) -> bool:
        return function is reads.item

    def scalar_of(self, array: Any, function: Callable[..., Any]) -> Any:
        if function is getitem or not reads.is_scalar(array):  # a list takes no CuPy array as index
            return None
        if array.dtype.kind != "f" and function not in (int, float, format):
            return None  # `math` takes such an array for a float, which rounds a large integer
        is_narrow_text = function is format and array.dtype.char in "ef"  # it has fewer digits
        return array.dtype.type(1) * array.item() if is_narrow_text else array.item()

    def host_view(self, value: object) -> np.ndarray[Any, Any] | None:
        return value if type(value) is np.ndarray else None

    def fingerprint(self, array: Any) -> Hashable:
        return array.data.ptr, array.shape, array.strides, array.dtype

    def global_cells(self, device: int) -> list[Cell]:
        return [_seed("cupy.random's state", partial(private.default_random_state, device))]

    def cells_of(self, value: Any) -> list[Cell]:
        kind: type = type(value)
        if issubclass(kind, cupy.random.Generator):  # in reach, its draws can be undone
            return [Cell("'s state", partial(private.generator_state, value))]
        return [_seed("", lambda: value)] if issubclass(kind, cupy.random.RandomState) else []

    def layout_getter(self) -> Callable[[Any], tuple[Any, ...]]:
        return attrgetter("data.ptr", "shape", "strides", "dtype", "data.device_id")

    def allocator(self, like: Any, layout: Layout) -> Callable[[], Any] | None:
        # The launcher runs only when the device is current.
        is_plain = layout == Layout.row_major(*layout[:2], *layout[3:])
        return partial(cupy.ndarray, layout.shape, like.dtype) if is_plain else None

    def holders(self, array: Any) -> int:
        # A view holds the first array, not the one that it was taken from.
        others = 0 if array.base is None else _base_references(array) - _UNHELD_BASE
        return sys.getrefcount(array) + others

    def can_copy(self, array: Any) -> bool:
        return type(array) is cupy.ndarray

    def view(self, base: Any, layout: Layout) -> Any:
        pointer = base.data + (layout.address - base.data.ptr if layout.nbytes else 0)
        return cupy.ndarray(layout.shape, layout.dtype, pointer, layout.strides)


def _host_bytes(data: Any) -> float:
    """Return the size of some data in bytes; infinity unless all of it is on the host."""
    if type(data) is np.ndarray:
        return math.inf if data.dtype.hasobject else data.nbytes
    if type(data) in (list, tuple, range):
        return sum(map(_host_bytes, data))
    return 8 if isinstance(data, numbers.Number | np.bool_) else math.inf


def _base_references(view: Any) -> int:
    return sys.getrefcount(view.base)


# Measured, since interpreters differ in which temporary references they count.
_UNHELD_BASE = _base_references(SimpleNamespace(base=object()))


def _seed(name: str, state: Callable[[], Any]) -> Cell:
    def put_back(seed: Any) -> None:
        if seed is not None:
            private.set_host_seed(state(), seed)

    return Cell(name, lambda: private.host_seed(state()), put_back, "host_random")
