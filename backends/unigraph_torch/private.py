"""The private PyTorch APIs that unigraph uses, each with its reason.

The others are in `dispatch`, `footprint`, `private_switches` and `private_wrappers`.
"""

from __future__ import annotations

import ctypes
import enum
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

# The documented way to walk what make_graphed_callables takes, again with an underscore.
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

CustomOpDef: Any = torch.library.CustomOpDef  # type: ignore[attr-defined]


def raw_stream_getter() -> Callable[[int], int]:
    """Return the getter of a device's current stream handle.

    The public getter builds a Stream object, which costs as much as a small replay.
    """
    return torch._C._cuda_getCurrentRawStream


def current_device() -> int:
    """Return the current GPU's index.

    The public getter first checks, in Python, that CUDA has been initialised.
    """
    return torch._C._cuda_getDevice()


def global_graph_hooks(event: str) -> dict[int, Callable[[Any], None]]:
    """Return the global hooks of graphs for an event.

    They can be added in public, from 2.14 on, but not listed.
    """
    return getattr(torch.cuda.graphs, f"_global_{event}_hooks", {})


class UnhookedGraph(torch.cuda.graphs.CUDAGraph):
    """A graph that the global graph hooks do not see.

    Only the C++ base class has calls that skip them.
    """

    _is_instantiated = False

    def capture_begin(self, *args: Any, **options: Any) -> None:
        torch._C._CUDAGraph.capture_begin(self, *args, **options)

    def capture_end(self) -> None:
        graph: Any = self
        if hasattr(graph, "capture_end_pre"):  # which also keeps the generators' buffers
            graph.capture_end_pre()
            graph.capture_end_post()
        else:
            torch._C._CUDAGraph.capture_end(self)

    def replay(self) -> None:
        if not self._is_instantiated:
            torch._C._CUDAGraph.instantiate(self)
            self._is_instantiated = True
        retained = getattr(self, "_retained", None)
        if retained and retained.sync_before_fire:  # those buffers outlive this stream's work
            retained.replay_streams.add(torch.cuda.current_stream())
        torch._C._CUDAGraph.replay(self)


def schema_of(operator: Any) -> Any:
    """Return an operator's schema. Nothing public says which of its arguments it writes."""
    return operator._schema


def alias_of(tensor: torch.Tensor, storage: Any) -> torch.Tensor:
    """Return a tensor laid out like this one over `storage`, with no autograd history."""
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    alias = alias.conj() if tensor.is_conj() else alias
    return negated(alias) if tensor.is_neg() else alias


def negated(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view with the negation bit flipped, which has no public setter."""
    return torch._neg_view(tensor)


def dispatches_in_python(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class has a `__torch_dispatch__`. No public call says."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def dispatch_keys(tensor: torch.Tensor) -> int:
    """Return a tensor's dispatch keys as one word, which nothing public shows."""
    return torch._C._dispatch_keys(tensor).raw_repr()


_add_reference = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def memory_snapshot(pool: tuple[int, int] | None) -> list[dict[str, Any]]:
    """Return the allocator's snapshot of a pool.

    The public call's binding drops a reference to each item that it is given. That frees a pool's
    id while it is in use, and crashes from the 257th pool on.
    """
    for item in (*(pool or (0, 0)), False):
        _add_reference(item)
    return torch.cuda.memory_snapshot(pool, include_traces=False)  # type: ignore[no-any-return]


def stream_switcher(device: int) -> tuple[Any, Callable[..., None]]:
    """The current stream as a tuple, and its setter: a tenth of `torch.cuda.stream`'s cost."""
    return torch._C._cuda_getCurrentStream(device), torch._C._cuda_setStream


def version_of(tensor: torch.Tensor) -> int:
    """Return a tensor's version counter, which can be raised in public, but not read."""
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return the version counters of several tensors, at half the cost of `version_of`."""
    try:
        return [each._version for each in tensors]
    except RuntimeError:  # an inference tensor has no counter
        return list(map(version_of, tensors))


VERSION = "_version"

# The public context manager costs more than the allocation of a result that it would surround.
inference_mode: Callable[[bool], AbstractContextManager[object]] = torch._C._InferenceMode


@contextmanager
def without_modes() -> Iterator[None]:
    """Suspend the modes that are active, which nothing public does."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@contextmanager
def with_modes_set_aside() -> Iterator[None]:
    """Suspend the modes that are active, but not a subclass's `__torch_dispatch__`."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def unrecorded_mm(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Multiply with no history, inference mode or `__torch_function__`; the last is not public."""
    with torch._C.DisableTorchFunction(), inference_mode(False), torch.no_grad():
        return torch.mm(first, second)


def function_modes() -> list[Any]:
    """The active function modes, outermost first. They can be entered in public, but not listed."""
    return torch.overrides._get_current_function_mode_stack()  # type: ignore[no-any-return]


@contextmanager
def uploads_dispatched() -> Iterator[None]:
    """Show dispatch modes the copy that `torch.tensor(..., device=...)` otherwise hides."""
    core: Any = torch._C
    previous = core._only_lift_cpu_tensors()
    core._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        core._set_only_lift_cpu_tensors(previous)


def is_compiled(function: Any) -> bool:
    """Return whether a function is a wrapper of `torch.compile`'s, and not of `disable`'s.

    Only these private marks tell.
    """
    marks = vars(function)
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


# The public swap_tensors refuses a tensor that has a weak reference or a live history.
swap_insides: Callable[[torch.Tensor, torch.Tensor], None] = torch._C._swap_tensor_impl
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def is_any_weakly_held(tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether C++ has a weak reference to one of these. Only a refused swap tells."""
    try:
        list(map(swap_insides, tensors, tensors))
    except RuntimeError:
        return True
    return False


def global_hook_getters() -> list[Callable[[], object]]:
    """Return getters for the global module hooks. They can be added in public, but not listed."""
    namespace = vars(torch.nn.modules.module)
    return [partial(namespace.get, f"_global_forward{kind}_hooks") for kind in ("", "_pre")]


# Whether another dispatch mode, vmap or a tracer has to see each operator. None is public.
TRANSFORM_GETTERS: tuple[Callable[[], object], ...] = tuple(
    getattr(torch._C, name)
    for name in ("_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_is_tracing")
)

# -1 outside forward-mode differentiation, which has no public query.
dual_level: Callable[[], int] = partial(
    vars(torch.autograd.forward_ad).__getitem__, "_current_level"
)


def unowned_storage(storage: Any) -> Any:
    """Return a storage over the same memory, which does not keep that allocated.

    Only DLPack is public, and it loses the offset.
    """
    return storage_at(storage.data_ptr(), storage.nbytes(), storage.device)


def storage_at(address: int, nbytes: int, device: torch.device) -> Any:
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)


def storage_holders(tensor: torch.Tensor) -> int:
    """Count the holders of a tensor's storage, its own base apart. Nothing public does."""
    count: int = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    if tensor._base is None:
        return count
    return count - 1 + max(_base_references(tensor) - _UNHELD_BASE, 0)


def storage_id(tensor: torch.Tensor) -> int:
    """Return what identifies a tensor's storage, or 0. The public way makes an object for it."""
    core: Any = torch._C
    return int(core._storage_address(tensor)) if core._has_storage(tensor) else 0


def tensors_on_storage(tensor: torch.Tensor) -> int:
    """Return how many tensors share a tensor's storage. Nothing public counts."""
    storages = tensor.untyped_storage(), torch.UntypedStorage(0, device="cpu")
    shared, unused = (torch._C._storage_Use_Count(each._cdata) for each in storages)
    return shared - unused


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that a view was made from. Nothing public tells."""
    return tensor._base


def _base_references(view: torch.Tensor) -> int:
    return sys.getrefcount(view._base)


def _unheld_base() -> int:
    """Return the reference count of a base that only its view holds.

    It varies with Python and PyTorch.
    """
    core: Any = torch._C
    with core.DisableTorchFunction(), core._DisableTorchDispatch(), torch.inference_mode(False):
        view = torch.empty(2, device="cpu")[:1]
        return _base_references(view)


_UNHELD_BASE = _unheld_base()


def impl_address(wrapper: Any) -> int:
    """Where the C++ object of a tensor, a storage or a generator lies."""
    return int(wrapper._cdata)


def script_module_of(value: Any) -> Any:
    """Return the C++ module behind a scripted module or method, which has no public name."""
    kind: type = type(value)
    if issubclass(kind, getattr(torch, "ScriptMethod", ())):
        return value.owner
    return value._c if issubclass(kind, torch.jit.ScriptModule) else None


def script_attributes(module: Any) -> list[tuple[str, Any]]:
    """Return all of a C++ module's attributes. Public methods list only tensors and submodules."""
    listed = torch._C._jit_debug_module_iterators(module)  # type: ignore[attr-defined]
    return list(listed["named_attributes"])


def is_script_class(kind: type) -> bool:
    """Return whether TorchScript has compiled a class, and so copies its instances at each read."""
    is_compiled = torch.jit._state._get_script_class(kind) is not None
    return is_compiled and not issubclass(kind, enum.Enum)


# Nothing public tells whether a tensor is a view, or of what, so programs use these.
VIEW_QUESTIONS = ("_base", "_is_view")
VIEW_PROBE: Callable[[torch.Tensor], bool] = torch.Tensor._is_view


def is_view(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a view, which nothing public tells.

    A view needs gradients whenever its base does.
    """
    return tensor._base is not None


def family_of(tensor: torch.Tensor) -> int:
    """Return an id that a tensor shares with all its views in autograd. Nothing public tells."""
    return int((tensor if tensor._base is None else tensor._base)._cdata)


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """Return a module's table of children. The public getters cost twenty times as much."""
    return module._modules


def module_call() -> Any:
    """Return the function behind a module's `__call__`, also while a tracer has replaced that.

    No public way diverts a module's calls for one thread, so `diverted_call` lends it its code.
    """
    return getattr(torch.nn.Module, "_wrapped_call_impl", None)


def diverted_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    # A module's `__call__` has this code during a diversion. It makes a plain call itself, so that
    # a compiler can follow it and warnings name their line.
    # Within a compiled function, the frames ahead are the compiler's. Any of ours would be too.
    is_compiled = (
        torch.compiler.is_dynamo_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
    )
    diverter: Any = None if is_compiled else "the diverter"
    if diverter and (route := diverter.route_of(self)):
        return route(self, *args, **kwargs)
    call = self._call_impl if self._compiled_call_impl is None else self._compiled_call_impl
    return call(*args, **kwargs)


def is_usual_module_call(call: Any) -> bool:
    """Return whether `module_call()` does no more than `diverted_call` does in its place."""
    can_ask = hasattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback")
    return can_ask and set(call.__code__.co_names) == {"_compiled_call_impl", "_call_impl"}


def is_compiled_in_place(module: Any) -> bool:
    """Return whether `module.compile()` has been called, which nothing public tells."""
    return vars(module).get("_compiled_call_impl") is not None


MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
"""A module's hooks can be added in public, but not listed."""


def storage_counter(tensors: Sequence[torch.Tensor]) -> tuple[Callable[[int], int], list[int]]:
    """Return a builtin that counts a storage's holders, and its argument for each tensor."""
    return torch._C._storage_Use_Count, [each.untyped_storage()._cdata for each in tensors]


# Autograd's engine tells what it is doing only in private.
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
running_node: Callable[[], Any] = torch._C._current_autograd_node
saved_tensor_hooks: Callable[[], Any] = partial(
    torch._C._autograd._top_saved_tensors_default_hooks, True
)
allows_saved_hooks: Callable[[], bool] = vars(torch._C._autograd)["_saved_tensors_hooks_is_enabled"]
backward_number: Callable[[], int] = torch._C._current_graph_task_id
# How the names of PyTorch's threads start. Nothing else shows whose they are between two tasks.
ENGINES_THREADS, POOLS_THREADS = b"pt_autograd", (b"PTThreadPool", b"pt_gloo", b"pt_nccl")


# Every backward goes through this function. Nothing public tells of one before its first node runs.
run_backward: Any = torch.autograd.graph._engine_run_backward


def roots_in(frame: FrameType) -> Sequence[Any]:
    """Return the tensors or edges at which a call of `run_backward` starts."""
    roots: Sequence[Any] = frame.f_locals[frame.f_code.co_varnames[0]]
    return roots


def creates_graph(frame: FrameType) -> bool:
    """Return whether a call of `run_backward` has `create_graph=True`."""
    given = frame.f_locals
    args, options = given.get("args", ()), given.get("kwargs", {})
    return bool(args[2] if len(args) > 2 else options.get("create_graph"))


def after_backward(callback: Callable[[], None]) -> None:
    """Have the running backward call this as it ends. Only the engine's own object offers that."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_running_node(callback: Callable[[], None]) -> None:
    """Have this called once autograd has added the running node's gradients to their sums.

    No hook runs then, but the engine puts the thread's state back, and so drops what is kept there.
    """
    token: set[None] = set()
    weakref.finalize(token, callback)
    references = sys.getrefcount(token)
    torch._C._stash_obj_in_tls(f"unigraph {id(token)}", token)
    if sys.getrefcount(token) == references:  # 2.11 drops one that it never took
        _add_reference(token)


def backward_is_selective() -> bool:
    """Return whether the running backward may have been given `inputs`. Only this query tells."""
    return not torch.autograd._is_checkpoint_valid()


def will_run(node: Any) -> bool:
    """Return whether the running backward executes a node, or returns the gradient that it gets."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its way to say that `autograd.grad` returns this leaf's gradient
        return True


def is_batched(gradient: torch.Tensor | None) -> bool:
    """Return whether a gradient stands for several, as under vmap. Nothing public tells."""
    functorch: Any = torch._C._functorch
    is_legacy = gradient is not None and functorch.is_legacy_batchedtensor(gradient)
    return is_legacy or are_transforms_active()


def unbatched(gradient: Any) -> Any:
    """Return the tensor that holds a gradient of `is_grads_batched`. Only that has its history."""
    return _without_batches(gradient)[0]


def batched_like(gradient: Any, tensor: Any) -> Any:
    """Return what stands for `tensor` as `gradient` does for its own `unbatched` tensor."""
    for level in _without_batches(gradient)[1]:
        tensor = torch._add_batch_dim(tensor, 0, level)
    return tensor


def _without_batches(gradient: Any) -> tuple[Any, list[int]]:
    """Return a gradient's `unbatched` tensor, and its batch levels.

    Nothing lists the levels, but one that it lacks gives an empty batch.
    """
    functorch: Any = torch._C._functorch
    levels: list[int] = []
    for level in reversed(range(1, 64)):
        if gradient is None or not functorch.is_legacy_batchedtensor(gradient):
            break
        if (inner := torch._remove_batch_dim(gradient, level, 0, 0)).shape[0]:
            gradient, levels = inner, [level, *levels]
    return gradient, levels


are_transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active


def apply(function: Any, *args: Any) -> Any:
    """`function.apply`, less a loop in Python that only wrappers left over from vmap need."""
    if are_transforms_active():
        return function.apply(*args)
    return super(torch.autograd.Function, function).apply(*args)


def node_class(function: Any) -> Any:
    """Return the class of a custom Function's nodes, which has no public name."""
    return function._backward_cls


def kind_at(end: tuple[Any, int]) -> tuple[tuple[int, ...], torch.dtype]:
    """Return the shape and type of the gradient at a node, which only a private field has."""
    metadata = end[0]._input_metadata[end[1]]
    return () if metadata.is_nested_tensor else tuple(metadata.shape), metadata.dtype


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


# The number of this thread's next node. Nothing public tells.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def set_node_number(node: Any, number: int) -> None:
    """Renumber a node. Autograd runs the highest that is ready first, and no setter is public."""
    node._set_sequence_nr(number)


def donates_buffers() -> bool:
    """Return whether a compiled backward reuses its saved buffers, and so cannot run twice.

    The switch has no public name.
    """
    return bool(sys.modules["torch._functorch.config"].donated_buffer)


def group_backend(given: Any) -> str | None:
    """The backend of a group as a collective's operator gets it: boxed, or by name."""
    distributed: Any = torch.distributed
    try:
        if isinstance(given, str):
            group = distributed.distributed_c10d._resolve_process_group(given)
        else:
            group = distributed.ProcessGroup.unbox(given)
        return str(distributed.get_backend(group))
    except (RuntimeError, ValueError, TypeError):
        return None


def finished_work(tensors: list[torch.Tensor]) -> Any:
    """A collective's handle that is done already. Only a backend could make one in public."""
    future: Any = torch.futures.Future()
    future.set_result(tensors)
    core: Any = torch._C
    return core._distributed_c10d._create_work_from_future(future).boxed()


def wait_for(result: Any) -> None:
    """Operators give a boxed handle, or tensors that only a private operator waits for."""
    if isinstance(result, torch.ScriptObject):
        torch.distributed.Work.unbox(result).wait()
    for tensor in result if isinstance(result, list) else [result]:
        if isinstance(tensor, torch.Tensor):
            torch.ops._c10d_functional.wait_tensor(tensor)


# This context manager keeps a subclass's `__torch_function__` out. No public switch does.
without_functions: Callable[[], Any] = torch._C.DisableTorchFunction
WAIT = "_c10d_functional::wait_tensor"
"""The operator that joins a functional collective. Only its private name identifies it."""


def forbid_inlining(function: FunctionType) -> None:
    """Keep Dynamo from inlining a function.

    This sets the mark of `torch.compiler.disable`, whose wrapper would slow every call down.
    """
    vars(function)["_torchdynamo_disable"] = True


def skip_frames(code: CodeType) -> None:
    """Have Dynamo ignore some code and all that it calls, as `torch.compiler.disable` does."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


STATIC_MARK = "_dynamo_static_input_type"


def is_marked_static(placeholder: Any) -> bool:
    """Return whether Dynamo has marked an input as a parameter or a buffer."""
    return bool(placeholder.meta.get("tensor_dict", {}).get(STATIC_MARK))


HOOK_ATTRIBUTES = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""A tensor's hooks can be added in public, but not listed."""


def intercept_hooks(tensor: Any, hook: Callable[[Any], Any], later: dict[int, Any]) -> None:
    """Have autograd call `hook` with a new result's gradient, and none that are registered later.

    Those go into `later`. `register_hook` gives the node the tensor's first table, and no other.
    """
    tensor._backward_hooks = {0: hook}
    tensor.grad_fn._register_hook_dict(tensor)
    tensor._backward_hooks = later


def hook_once(end: tuple[Any, int], hook: Callable[[Any], None]) -> None:
    """Show `hook` the next gradient at a node, also one that `autograd.grad` takes there.

    Only a tensor's hook sees that, and the tensor may be gone, or have another history by now.
    """

    def once(gradient: Any) -> None:
        remove()
        hook(gradient)

    node, at = end
    if node.name() == "torch::autograd::AccumulateGrad":
        if node.variable.requires_grad:  # a leaf that has been frozen since keeps no gradient
            remove = node.variable.register_hook(once).remove
    else:
        stand_in: Any = torch.empty(at + 1, device="cpu", requires_grad=True).unbind()[at]
        stand_in._backward_hooks = {0: once}
        remove = stand_in._backward_hooks.clear
        node._register_hook_dict(stand_in)


def is_multi_grad_hook(hook: object) -> bool:
    """Return whether a tensor's hook is from `register_multi_grad_hook`. Only its code tells."""
    name = getattr(getattr(hook, "__code__", None), "co_qualname", "")
    return name.startswith("register_multi_grad_hook.")


def step_hook_count(optimizer: Any) -> int:
    """Count an optimizer's step hooks, which can be added in public, but not listed."""
    kinds = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    return sum(len(vars(optimizer).get(each, ())) for each in kinds)


SCALER_STEPS = "_per_optimizer_states"
"""Where a GradScaler notes what it has done since its last update, which makes it anew."""


def empty_host_cache() -> None:
    """Free the pools of pinned memory that captures make. 2.11 has no public way to."""
    torch._C._host_emptyCache()


def unwatched() -> AbstractContextManager[object]:
    """Hides our own operators from dispatch modes, which has no public switch."""
    return torch._C._DisableTorchDispatch()


def hold_pool(device: int, pool: Any) -> Callable[[], None]:
    """Make a private pool, and return what releases it.

    `torch.cuda.MemPool` would do, but its destructor ends the process if any capture is open.
    """
    core: Any = torch._C
    core._cuda_beginAllocateCurrentThreadToPool(device, pool)
    core._cuda_endAllocateToPool(device, pool)
    return partial(core._cuda_releasePool, device, pool)


@contextmanager
def allocating_to(device: int, pool: Any) -> Iterator[None]:
    """Route allocations to a pool from `hold_pool`, as `torch.cuda.use_mem_pool` would."""
    core: Any = torch._C
    core._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        core._cuda_endAllocateToPool(device, pool)
        core._cuda_releasePool(device, pool)


# The operators that hold the backward formulas of the public decompositions are private.
EIGH, SVD, DET = (getattr(torch.ops.aten, f"_linalg_{e}").default for e in ("eigh", "svd", "det"))


def is_fft(operator: Any) -> bool:
    """Return whether an operator is one of the private ones that look up an FFT plan."""
    return bool(operator.name().startswith("aten::_fft_"))


def dropout_state_in(operator: Any, args: Any) -> torch.Tensor | None:
    """The buffer that cuDNN's RNN is about to draw from, if this is one that draws."""
    if operator is not torch.ops.aten._cudnn_rnn.default:
        return None
    *_, probability, is_training, _, _, state = args
    return state if probability and is_training else None


def holder_count_getter(tensor: torch.Tensor) -> Callable[[], int]:
    """Counts the tensor's holders in C++, where nothing public looks."""
    return tensor._use_count  # type: ignore[attr-defined,no-any-return]


def is_same_generator(first: Any, second: Any) -> bool:
    """Return whether two objects are one generator. An operator gets a new object for its own."""
    return bool(first._cdata == second._cdata)


_MOST_GENERATOR_WORDS = 16


@cache
def rnn_reseed_getter(generator: Any) -> Callable[[], bool | None]:
    """Whether the next RNN with dropout will seed its state anew; None if that cannot be told.

    A default generator keeps this in a flag whose only getter resets it.
    """
    if (offset := _rnn_flag_offset(generator.device)) is None:
        return lambda: None
    is_seeded = ctypes.c_uint8.from_address(generator._cdata + offset)
    return lambda: not is_seeded.value


@cache
def _rnn_flag_offset(device: torch.device) -> int | None:
    """Return where a generator keeps the flag for reseeding an RNN, if that can be found.

    The flag follows the pointer to the state: the word that changes as a state is shared.
    """
    generator: Any = torch.Generator(device)
    spare: Any = torch.Generator(device)
    words = ctypes.c_size_t * _MOST_GENERATOR_WORDS
    theirs, ours = (words.from_address(each._cdata) for each in (generator, spare))
    before = ours[:]
    spare.graphsafe_set_state(generator)
    moved = [at for at, word in enumerate(before) if word != ours[at] == theirs[at]]
    offset = (moved[0] + 1) * ctypes.sizeof(ctypes.c_size_t) if moved else 0
    is_clear = offset and not ctypes.c_uint8.from_address(spare._cdata + offset).value
    return offset if is_clear else None


_COMPILED_KERNELS = {
    "triton.compiler.compiler": "CompiledKernel",
    "torch._inductor.runtime.static_triton_launcher": "StaticallyLaunchedCudaKernel",
}


def kernels_that_unload() -> list[type]:
    """The classes in use whose kernels are unloaded as they die, as in newer releases."""
    kinds = (getattr(sys.modules.get(at), name, None) for at, name in _COMPILED_KERNELS.items())
    return [kind for kind in kinds if kind and hasattr(kind, "__del__")]


def module_of(kernel: Any) -> object:
    """Return the handle of a compiled kernel's module, once it is loaded."""
    return getattr(kernel, "module", None)


def capture_query() -> Iterator[tuple[Any, str]]:
    """Yield where `is_current_stream_capturing` finds its C function, if it still does so by name.

    Replacing the public function would miss the callers that have imported it.
    """
    graphs, name = torch.cuda.graphs, "_cuda_isCurrentStreamCapturing"
    if name in graphs.is_current_stream_capturing.__code__.co_names:
        yield graphs, name


def on_out_of_memory(observer: Callable[[int, int, int, int], None]) -> None:
    """Have the allocator call `observer` before it raises. The first argument is the device."""
    torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]
