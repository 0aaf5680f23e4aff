"""What `graphed` has to know about PyTorch, on a GPU or in rehearsal."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from unigraph.backend import (
    Backend,
    Cell,
    Extent,
    Host,
    Layout,
    Needs,
    Observer,
    PublicCall,
    Semantics,
    Storage,
)
from unigraph_torch import (
    capture_query,
    casts,
    copies,
    dropout,
    formulas,
    higher_order,
    kept,
    leaves,
    libraries,
    memory,
    private,
    private_wrappers,
    public_calls,
    scripted,
    shared_casts,
    threads,
    wrappers,
)
from unigraph_torch.autograd import TorchAutograd, note_casts
from unigraph_torch.dispatch import AsDispatched, is_custom, is_operator
from unigraph_torch.effects import EFFECTFUL
from unigraph_torch.errors import classify
from unigraph_torch.footprint import flag_offsets, footprint_of
from unigraph_torch.generators import with_generators, without_draws
from unigraph_torch.host_traffic import HostTraffic, raw_access
from unigraph_torch.operators import uses_cublas
from unigraph_torch.questions import QUESTIONS
from unigraph_torch.splitting import EagerCaller, SplitOperators, overloads_of, splitting
from unigraph_torch.streams import OwnStream
from unigraph_torch.switches import Switches
from unigraph_torch.tensors import layout_of, torch_dtype
from unigraph_torch.tracers import ARITHMETIC, WITH_OUTPUT, Feeder, HostValues
from unigraph_torch.training import needs_of
from unigraph_torch.watcher import Watcher

Tensor = torch.Tensor
Semantics.worker_tests.append(threads.is_worker)


class TorchSemantics(Semantics):
    """What `graphed` has to know about PyTorch.

    In rehearsal the backend also has arrays that are not tensors; those get the defaults.
    """

    autograd = TorchAutograd()
    machinery = (
        *("torch._", "torch.fx.graph.", "torch.fx.node.", "torch.cuda.", "torch.jit.", "triton."),
        *("torch.profiler.", "torch.autograd.profiler.", "torch.utils.tensorboard."),
        *("torch.overrides.", "torch.library.", "torch.storage.", "torch.utils.hooks."),
        *("torch.utils._python_dispatch.", "torch.utils._config_module.", "torch.utils._stats."),
    )
    compilers = ("torch._dynamo.convert_frame.", "torch._inductor.compile_fx.", "triton.compiler.")
    dispatchers = (
        *("torch._ops.", "torch._library.simple_registry.", "torch._opaque_base."),
        *("torch._compile.", "torch._dynamo.eval_frame.", "torch.overrides."),
    )
    effectful = EFFECTFUL
    native_packages = ("torch", "triton", "optree")
    array_properties = MappingProxyType({private.VERSION: private.version_of})
    array_questions = QUESTIONS
    address_names = (*Semantics.address_names, "is_set_to")
    patchable = (Tensor,)
    lists_calls = True
    size_tracer_members = staticmethod(public_calls.size_tracer_members)
    traits_of = staticmethod(public_calls.traits_of)
    form_of = staticmethod(public_calls.form_of)
    form_test = staticmethod(public_calls.form_test)
    conformer = staticmethod(public_calls.conformer)
    blank_of = staticmethod(public_calls.blank_of)
    fill = staticmethod(Tensor.copy_)  # type: ignore[assignment]
    is_wrapper = staticmethod(wrappers.is_wrapper)
    unwrap = staticmethod(wrappers.unwrap)
    has_loose_size = staticmethod(wrappers.has_loose_size)
    class_cells = staticmethod(wrappers.class_cells)
    have_same_bits = staticmethod(public_calls.have_same_bits)

    def __init__(self, backend: Backend, device_type: str) -> None:
        super().__init__(backend)
        self._type = device_type
        self._switches = Switches(device_type)

    @contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        formulas.install()
        cached = torch.is_autocast_cache_enabled()
        # A backward stays on this thread, as its eager calls and its library handles must.
        watcher = Watcher(observer, self._type, libraries.notice)
        uploads = private.uploads_dispatched()
        with ExitStack() as stack:
            stack.callback(torch.set_autocast_cache_enabled, cached)
            answers: AbstractContextManager[object] = nullcontext()
            if observer.capturing:
                stack.enter_context(self.capturing_calls())
                # Cached casts would hold the pool's memory. But under gradients the cache decides
                # how a weight's are summed, it hides a weight's update until the block ends, and
                # Dynamo compiles again if it is switched.
                is_needed = torch.is_grad_enabled() or observer.needs_casts
                torch.set_autocast_cache_enabled(cached and is_needed)
                answers = capture_query.answering(observer, self._type == "cpu")
            with torch.autograd.set_multithreading_enabled(False), uploads, answers, watcher:
                yield
                watcher.await_collectives()
            if observer.capturing:
                note_casts(self._type)

    def capturing_calls(self) -> AbstractContextManager[object]:
        self._expect_workspaces()
        return casts.emptied()

    def sparing_caches(self) -> AbstractContextManager[object]:
        return casts.bypassed()

    def watch_calls(self, call: PublicCall) -> AbstractContextManager[object]:
        return public_calls.CallWatcher(call)

    def memory_of(self, array: Any) -> int:
        return private.storage_id(array)

    def is_graphable(self, array: Any) -> bool:
        return bool(array.device.type == self._type and array.numel())

    def _expect_workspaces(self) -> None:
        """Mark the current stream, if it is ours, as one that may get libraries' workspaces.

        `graphed` also runs eager work on a pool's stream, and adds branches on others.
        """
        backend = self.backend
        if stream := OwnStream.all.get(backend.stream_handle(backend.current_device())):
            stream.is_suspect = True

    def watch_operators(self, observer: Observer) -> AbstractContextManager[object]:
        formulas.install()
        return Watcher(observer, self._type)

    def watch_host_traffic(
        self, refuse: Callable[[str, str], None]
    ) -> AbstractContextManager[object]:
        return HostTraffic(refuse, self._type)

    def raw_access(self, names: Collection[str], packages: Collection[str]) -> str | None:
        return raw_access(names, packages)

    def watch_host_values(self, host: Host) -> AbstractContextManager[object]:
        return HostValues(host, self._type)

    def tracer_members(self, host: Host) -> Mapping[str, object]:
        return Feeder(host, self._type).members()

    def stand_ins(self, host: Host) -> Mapping[int, object]:
        return Feeder(host, self._type).stand_ins()

    def with_output(self, function: Callable[..., Any]) -> Callable[..., Any] | None:
        return WITH_OUTPUT.get(function)

    def may_refuse(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        if isinstance(function, AsDispatched):  # a write through a mask, whose count has to fit
            is_spread = len(args) > 2 and isinstance(args[2], Tensor) and args[2].numel() == 1
            return not is_spread and private.backward_number() < 0
        is_plain = len(args) == 2 and not kwargs and any(type(each) is float for each in args)
        return not (is_plain and function in ARITHMETIC)

    def reads_item(self, function: Callable[..., Any]) -> bool:
        return function is Tensor.item

    def scalar_of(self, array: Any, function: Callable[..., Any]) -> Any:
        is_scalar = type(array) is Tensor and not (array.ndim or array.is_complex())
        if not is_scalar:
            return None
        # `math` takes a tensor for a float, which rounds a large integer.
        is_rounded = function in (math.floor, math.ceil) and not array.is_floating_point()
        return (array.double() if is_rounded else array).item()

    def copier(self, array: Any) -> Callable[[Any], Any] | None:
        return copies.copier(array) if type(array) is Tensor and self.can_copy(array) else None

    def is_host_array(self, value: object) -> bool:
        if type(value) is not Tensor:
            return super().is_host_array(value)
        return self._type != "cpu" and value.is_cpu and not value.requires_grad

    def operator_modes(self) -> Hashable:
        modes: Any = self.local_modes()
        return False, *modes[1:]

    def has_moved(self, storage: Storage) -> bool:
        (start, stop), owner = storage
        assert isinstance(owner, torch.UntypedStorage)
        return (owner.data_ptr(), owner.nbytes()) != (start, stop - start)

    def drawing_from(self, generators: Sequence[Any]) -> AbstractContextManager[object]:
        return with_generators(generators)

    def trim_cache(self, device: int) -> None:
        if self._type == "cuda":
            memory.trim_cache(device)

    def emitting(self) -> AbstractContextManager[object]:
        self._expect_workspaces()
        return nullcontext()

    def in_body(self) -> AbstractContextManager[object]:
        is_gpu = self._type == "cuda"
        return without_draws(self.backend.current_device()) if is_gpu else nullcontext()

    def unwatched(self) -> AbstractContextManager[object]:
        return private.without_modes()

    def classify(self, error: BaseException, has_gradients: bool) -> tuple[str, str, bool] | None:
        return classify(error, has_gradients)

    def forget_errors(self) -> None:
        with suppress(RuntimeError):  # the check after a launch reports the error, and clears it
            torch.ones(1, device=self._type)

    def is_distributed(self) -> bool:
        return torch.distributed.is_available() and torch.distributed.is_initialized()

    def uses_tf32(self, operators: Collection[str]) -> bool:
        cuda: Any = torch.backends.cuda
        cudnn: Any = torch.backends.cudnn
        settings = {"mm": cuda.matmul, "convolution": cudnn.conv, "rnn": cudnn.rnn}
        used = (each for word, each in settings.items() if any(word in name for name in operators))
        return self._type == "cuda" and any(each.fp32_precision == "tf32" for each in used)

    def is_compiled(self, function: Any) -> bool:
        return private.is_compiled(function) or higher_order.compiles_its_arguments(function)

    def is_transformed(self) -> bool:
        return private.dual_level() >= 0 or any(get() for get in private.TRANSFORM_GETTERS)

    def modes(self) -> Hashable:
        return self._switches.key()

    def local_modes(self) -> Hashable:
        return self._switches.local()

    def under(self, modes: Any) -> AbstractContextManager[object]:
        return under_modes(self._type, modes)

    def mode_restorer(self) -> Callable[[], None]:
        gradients, device_type = torch.is_grad_enabled(), self._type
        autocast = torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type)

        def restore() -> None:
            torch.set_grad_enabled(gradients)
            torch.set_autocast_enabled(device_type, autocast)
            torch.set_autocast_dtype(device_type, dtype)

        return restore

    def fixed_modes(self) -> Hashable:
        return self._switches.fixed()

    def unowned(self, array: Any) -> Any:
        if not isinstance(array, Tensor):
            return super().unowned(array)
        return private.alias_of(array, private.unowned_storage(array.untyped_storage()))

    def holders(self, array: Any) -> int:
        if not isinstance(array, Tensor):
            return super().holders(array)
        return sys.getrefcount(array) + private.storage_holders(array)

    def holder_counter(self, arrays: Sequence[Any]) -> Callable[[], list[int]]:
        if not all(isinstance(array, Tensor) for array in arrays):
            return super().holder_counter(arrays)
        count, storages = private.storage_counter(arrays)
        return lambda: [*map(sys.getrefcount, arrays), *map(count, storages)]

    def mover(self, lent: Sequence[Any], is_thorough: bool) -> kept.Mover | None:
        are_tensors = all(isinstance(each, Tensor) for each in lent)
        return kept.mover(lent, is_thorough) if are_tensors else None

    def drop_caches(self) -> None:
        shared_casts.before_emptying()
        torch.clear_autocast_cache()  # a cast's history holds the leaf, which may alias an argument

    def takes_workspace(self, operator: str) -> bool:
        return uses_cublas(operator)

    def is_operator(self, name: Any) -> bool:
        return bool(overloads_of(name))

    def is_custom_operator(self, name: Any) -> bool:
        return any(map(is_custom, overloads_of(name)))

    def splitting(
        self, names: Collection[Any], call: EagerCaller
    ) -> AbstractContextManager[object]:
        return splitting(names, self._type, call)

    def is_split(self, value: Any, names: Collection[Any]) -> bool:
        is_candidate = issubclass(type(value), private.CustomOpDef) or is_operator(value)
        return is_candidate and value in SplitOperators(names)

    def needs_of(self, value: object) -> Needs | None:
        return needs_of(value, self._type)

    def fingerprint(self, array: Any) -> Hashable:
        if not isinstance(array, Tensor):
            return super().fingerprint(array)
        try:
            flags = array.requires_grad, array.is_conj(), array.is_neg()
            return array.data_ptr(), array.shape, array.stride(), array.dtype, flags
        except RuntimeError:
            if torch.nn.parameter.is_lazy(array):
                raise ValueError("The tensor has not been initialised.") from None
            raise

    def restore_flags(self, array: Any, fingerprint: Any) -> None:
        if isinstance(array, Tensor) and array.is_leaf:
            *_, (array.requires_grad, _, _) = fingerprint

    def vacate(self, storage: Storage) -> None:
        if isinstance(storage.owner, torch.UntypedStorage) and storage.owner.nbytes():
            storage.owner.resize_(0)

    def global_cells(self, device: int) -> list[Cell]:
        generators = [torch.default_generator]
        if self._type == "cuda":
            generators.append(torch.cuda.default_generators[device])
        return [
            *(Cell("PyTorch's global module hooks", get) for get in private.global_hook_getters()),
            *(self._random("PyTorch's random generator", each) for each in generators),
        ]

    def cells_of(self, value: Any) -> list[Cell]:
        kind: type = type(value)
        if issubclass(kind, Tensor):
            own = [wrappers.cell_of(value)] if wrappers.is_wrapper(value) else []
            return own + leaves.gradient_cells(value)
        if issubclass(kind, torch.amp.GradScaler):
            steps = partial(getattr, value, private.SCALER_STEPS, {})
            return [Cell("'s progress", lambda: len(steps()), lambda _: steps().clear())]
        if issubclass(kind, torch.optim.Optimizer):  # a hook widens what an eager step can reach
            return [Cell("'s hooks", partial(private.step_hook_count, value))]
        if issubclass(kind, torch.Generator):
            return [self._random("", value)]
        if (module := private.script_module_of(value)) is not None:
            return list(scripted.attribute_cells(module))
        if issubclass(kind, torch.fx.Graph):
            return [Cell("'s nodes", partial(_graph_state, value), needs_name="nodes")]
        return []

    def _random(self, name: str, generator: torch.Generator) -> Cell:
        return Cell(
            name,
            partial(dropout.get_state, generator),
            partial(dropout.set_state, generator),
            "device_random" if generator.device.type == self._type else "host_random",
        )

    def host_view(self, value: Any) -> np.ndarray[Any, Any] | None:
        if issubclass(type(value), Tensor) and value.is_cpu:
            return layout_of(value).host_view(value.untyped_storage())
        return None

    def restorer(self, array: Any) -> Callable[[], None]:
        if not isinstance(array, Tensor):
            return super().restorer(array)
        data, is_leaf, needs_gradient = array.data, array.is_leaf, array.requires_grad
        gradient = array.grad if is_leaf else None

        def restore() -> None:
            if is_leaf and not array.is_leaf:
                with suppress(RuntimeError):  # a view cannot be detached in place
                    array.detach_()
            if layout_of(array) != layout_of(data):
                array.data = data
            if is_leaf and array.is_leaf:
                array.requires_grad, array.grad = needs_gradient, gradient

        return restore

    def is_parameter(self, array: Any) -> bool:
        has_gradient = isinstance(array, Tensor) and leaves.has_gradient(array)
        return has_gradient or isinstance(array, torch.nn.Parameter)

    def can_copy(self, array: Any) -> bool:
        if not isinstance(array, Tensor):
            return True
        if type(array) is not Tensor:
            return False
        return not (names := vars(array)) or all(map(private_wrappers.is_note, names))

    def mode_for(self, array: Any) -> Callable[[], AbstractContextManager[object]] | None:
        if isinstance(array, Tensor) and array.is_inference() != torch.is_inference_mode_enabled():
            return partial(private.inference_mode, array.is_inference())
        return None

    def view(self, base: Any, layout: Layout) -> Any:
        if not isinstance(base, Tensor):
            return super().view(base, layout)
        storage, dtype = base.untyped_storage(), torch_dtype(layout.dtype)
        offset = (layout.address - storage.data_ptr()) // layout.itemsize if layout.nbytes else 0
        strides = [stride // layout.itemsize for stride in layout.strides]
        # A view made without gradients could never be written with them, as a new result can.
        with torch.set_grad_enabled(torch.is_grad_enabled() or not base.requires_grad):
            if dtype == base.dtype:
                return base.as_strided(layout.shape, strides, offset)
            if dtype == base.dtype.to_real():
                return torch.view_as_real(base).as_strided(layout.shape, strides, offset)
            if dtype.to_real() == base.dtype:
                pairs = [*(2 * stride for stride in strides), 1]
                return torch.view_as_complex(base.as_strided((*layout.shape, 2), pairs, 2 * offset))
        return base.new_empty(0, dtype=dtype).set_(storage, offset, layout.shape, strides)

    def padded(self, array: Any, shape: tuple[int, ...], fill: float) -> Any:
        if not isinstance(array, Tensor):
            return None
        larger = array.new_full(shape, fill)
        larger[tuple(map(slice, array.shape))].copy_(array)
        return larger

    def compact(self, array: Any) -> Any:
        return array.clone() if isinstance(array, Tensor) else None

    def row_major_copy(self, array: Any) -> Any:
        is_tensor = isinstance(array, Tensor)
        return array.clone(memory_format=torch.contiguous_format) if is_tensor else None

    def mode_probes(
        self, uses_libraries: bool, names: Collection[str]
    ) -> Sequence[Callable[[], object]]:
        switches = self._switches.probes(uses_libraries, names)
        return *private.TRANSFORM_GETTERS, private.dual_level, *switches

    def layout_getter(self) -> None:
        return None

    def array_probes(self, array: Any, is_argument: bool) -> Sequence[Any]:
        if not isinstance(array, Tensor):
            return ()
        probes: list[Any] = [Tensor.requires_grad, Tensor.is_neg]
        probes += [Tensor.is_conj] * array.is_complex()
        if is_argument and not self.is_parameter(array):  # a gradient would make it one
            probes += [Tensor.is_leaf, private.VIEW_PROBE] * array.requires_grad
            probes += [Tensor.grad if leaves.keeps_gradient(array) else Tensor.retains_grad]
        return probes

    def flag_offsets(self, array: Any) -> Sequence[int]:
        return flag_offsets(array) if isinstance(array, Tensor) else ()

    def footprint(self, array: Any) -> Sequence[Extent]:
        return footprint_of(array) if isinstance(array, Tensor) else ()

    def allocator(self, like: Any, layout: Layout) -> Callable[[], Any] | None:
        if not isinstance(like, Tensor):
            return None
        strides = tuple(stride // layout.itemsize for stride in layout.strides)
        return partial(like.new_empty_strided, layout.shape, strides)

    def gradients_enabled(self) -> bool:
        return torch.is_grad_enabled()

    def requires_gradient(self, array: Any) -> bool:
        return isinstance(array, Tensor) and array.requires_grad

    def uses_gradients(self, value: object) -> bool:
        return issubclass(type(value), torch.optim.Optimizer)

    def exchanged(self, pairs: Sequence[tuple[Any, Any]]) -> AbstractContextManager[object] | None:
        return leaves.exchanged(pairs)

    def keeping_sums(self) -> AbstractContextManager[object]:
        return shared_casts.kept(self._type)

    def with_stale_cast(self, weights: Sequence[Any]) -> Any:
        return casts.first_stale(weights, self._type)

    def cast_hazard(self, weights: Sequence[Any]) -> Callable[[], str | None] | None:
        return casts.hazard_of(weights, self._type)

    def has_hooks(self, array: Any) -> bool:
        return leaves.has_hooks(array)

    def watch_backward(self, arrays: Sequence[Any]) -> AbstractContextManager[list[Any]]:
        return leaves.watch_backward(arrays)

    def version(self, array: Any) -> int:
        return private.version_of(array) if isinstance(array, Tensor) else 0

    def mark_written(self, arrays: Sequence[Any]) -> None:
        torch.autograd.graph.increment_version(arrays)


@contextmanager
def under_modes(device_type: str, modes: Any) -> Iterator[None]:
    gradients, inference, autocast, dtype = modes
    with (
        torch.inference_mode(inference),
        torch.set_grad_enabled(gradients),
        torch.autocast(device_type, dtype, autocast),
    ):
        yield


def _graph_state(graph: torch.fx.Graph) -> tuple[object, ...]:
    return tuple([(each.op, each.target, each.args, each.kwargs) for each in graph.nodes])
