"""`torch.cuda`'s graph API over unigraph. docs/migration.md lists each difference."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.cuda import graphs
from torch.utils.hooks import RemovableHandle

import unigraph as ug
from unigraph.backend import Backend, named_backend
from unigraph_torch import dynamo
from unigraph_torch.generators import USUAL_ROOM, with_generators
from unigraph_torch.hooks import Hook, Hooks, Retained
from unigraph_torch.memory import PoolId
from unigraph_torch.pool import noting_other_pools, with_pool_id
from unigraph_torch.private import tree_leaves, tree_map_only

__all__ = [
    "CUDAGraph",
    "graph",
    "graph_pool_handle",
    "is_current_stream_capturing",
    "make_graphed_callables",
]

_LEAST_CALLS = 3  # a warm-up, the forward's capture, and the backward's
_pools: weakref.WeakValueDictionary[tuple[PoolId, int], ug.Pool] = weakref.WeakValueDictionary()
_shared_ids: set[PoolId] = set()
_rehearsal_ids = itertools.count(1)


def _is_rehearsal() -> bool:
    named = named_backend()
    return named is not None and named.name == "cpu"


def _backend() -> Backend:
    return ug.get_backend("cpu" if _is_rehearsal() else "torch")


def graph_pool_handle() -> PoolId:
    return (0, next(_rehearsal_ids)) if _is_rehearsal() else graphs.graph_pool_handle()


def is_current_stream_capturing() -> bool:
    if _is_rehearsal():
        return ug.is_current_stream_capturing()
    return torch.cuda.is_initialized() and graphs.is_current_stream_capturing()


def _pool_for(handle: Any, device: int, is_shared: bool = True) -> ug.Pool:
    """The handle is its id in PyTorch too, so PyTorch's own graphs and pools can share it."""
    if not (isinstance(handle, tuple) and list(map(type, handle)) == [int, int]):
        raise TypeError(f"{handle!r} is not a pool. Use graph_pool_handle() or a graph's pool().")
    if (pool := _pools.get((handle, device))) is None:
        # PyTorch cannot reopen a pool whose graphs are gone.
        with with_pool_id(None if handle in _shared_ids else handle):
            pool = _pools[handle, device] = ug.Pool(backend=_backend(), device=device)
    if is_shared:
        _shared_ids.add(handle)
    return pool


def _refuse(**options: bool) -> None:
    for name in filter(options.get, options):
        raise ug.UnsupportedError(f"{name} works only with PyTorch's own graphs. Leave it out.")


def _check_rng_states(count: int) -> None:
    if count < 0:
        raise ValueError(f"num_rng_states is {count}. Give the number of generators, or 0.")


class CUDAGraph:
    """`unigraph` is the graph underneath, for `describe` and `profile`."""

    def __init__(self, keep_graph: bool = False, num_rng_states: int = USUAL_ROOM) -> None:
        _check_rng_states(num_rng_states)
        self._num_rng_states = num_rng_states
        self._hooks, self._retained = Hooks(), Retained()
        self._keeps_graph = keep_graph
        self._is_instantiated = self._is_debugging = self._is_ending = False
        self._generators: list[torch.Generator] = []
        self._handle: PoolId | None = None
        self._other_pools: list[PoolId] = []
        self._capture: ExitStack | None = None
        self._device = _backend().current_device()
        self.unigraph = ug.CUDAGraph(backend=_backend())

    def register_generator_state(self, generator: torch.Generator) -> None:
        is_on_gpu = generator.device.type == "cuda"
        self._generators.append(generator.graphsafe_get_state() if is_on_gpu else generator)

    def register_capture_start_hook(self, hook: Hook) -> RemovableHandle:
        return self._hooks.add("capture_start", hook)

    def register_capture_end_hook(self, hook: Hook) -> RemovableHandle:
        return self._hooks.add("capture_end", hook)

    def register_post_instantiate_hook(self, hook: Hook) -> RemovableHandle:
        return self._hooks.add("instantiate", hook)

    def register_replay_start_hook(self, hook: Hook) -> RemovableHandle:
        return self._hooks.add("replay_start", hook)

    def register_replay_end_hook(self, hook: Hook) -> RemovableHandle:
        return self._hooks.add("replay_end", hook)

    def register_destroy_callback(
        self, cb: Callable[[], None], *, synchronize_before_release: bool = False
    ) -> RemovableHandle:
        """Call `cb` once the graph is reset or dropped. Its replays are always waited for."""
        return self._retained.add_callback(cb)

    def retain_object(
        self, obj: object, *, synchronize_before_release: bool = False
    ) -> RemovableHandle:
        """Keep `obj` until the graph is reset or dropped. Its replays are always waited for."""
        return self._retained.add_object(obj)

    def capture_begin(
        self,
        pool: PoolId | None = None,
        capture_error_mode: str = "global",
        check_input_liveness: bool = False,
    ) -> None:
        _refuse(check_input_liveness=check_input_liveness)
        stack, current = ExitStack(), ug.current_stream(backend=_backend())
        stack.enter_context(self._capturing(pool, current, capture_error_mode))
        self._capture = stack

    def capture_end(self) -> None:
        stack, self._capture = self._capture, None
        (stack.close if stack else self.unigraph.capture_end)()

    @contextmanager
    def _capturing(self, given: Any, stream: Any, mode: str) -> Iterator[None]:
        given = getattr(given, "id", given)  # a MemPool
        device = _backend().device_index(getattr(stream, "device_index", None))
        if device != self._device and self._handle is None:  # as PyTorch, go by the capture's
            self._device, self.unigraph = device, ug.CUDAGraph(backend=_backend(), device=device)
        if self._is_debugging:
            self.unigraph.enable_debug_mode()
        handle = graph_pool_handle() if given is None else given
        pool = _pool_for(handle, device, is_shared=given is not None)
        other_pools: list[PoolId] = []
        with (
            with_generators(self._generators, self._num_rng_states),
            noting_other_pools(other_pools),
            ug.graph(self.unigraph, pool, stream, mode),
        ):
            self._handle, self._is_instantiated = handle, not self._keeps_graph
            self._other_pools = other_pools
            self.unigraph.retain(self._retained)  # which lets go only once its replays are done
            self._hooks.run("capture_start", self)
            yield
        if self._handle is None:  # it was reset meanwhile
            return
        self._is_ending = True  # these hooks may read the raw graph, kept or not
        try:
            self._hooks.run("capture_end", self)
            if not self._keeps_graph:
                self._hooks.run("instantiate", self)
        finally:
            self._is_ending = False

    def instantiate(self) -> None:
        # This and the next two messages begin as PyTorch's do, since callers match on them.
        if not self._keeps_graph:
            raise ug.GraphStateError(
                "instantiate() is intended to be called by the user only when keep_graph=true. "
                "Make the graph with keep_graph=True."
            )
        self.unigraph.instantiate()
        self._is_instantiated = True
        self._hooks.run("instantiate", self)

    def raw_cuda_graph(self) -> int:
        if not (self._keeps_graph or self._is_ending):
            raise ug.GraphStateError(
                "You cannot access the raw cudaGraph_t instance unless CUDAGraph was initialized "
                "with keep_graph=true. Make the graph with keep_graph=True."
            )
        return self.unigraph.raw_cuda_graph()

    def raw_cuda_graph_exec(self) -> int:
        if not self._is_instantiated:
            raise ug.GraphStateError(
                "You cannot access the raw cudaGraphExec_t instance until instantiate() has been "
                "called. Call that, or replay(), after the capture."
            )
        return self.unigraph.raw_cuda_graph_exec()

    def replay(self) -> None:
        if self._keeps_graph and not self._is_instantiated:  # the raw graph may have been edited
            self.instantiate()
        self._hooks.run("replay_start", self)
        try:
            self.unigraph.replay()
        finally:
            self._hooks.run("replay_end", self)

    def reset(self) -> None:
        self.unigraph.reset()
        self._handle, self._is_instantiated = None, False
        if self._capture:
            self.capture_end()
        self._retained = Retained()

    def pool(self) -> PoolId:
        if self._handle is None:
            raise ug.GraphStateError("This graph has no pool yet. Capture first.")
        _shared_ids.add(self._handle)
        return self._handle

    def pools(self) -> list[PoolId]:
        return list(dict.fromkeys([self.pool(), *self._other_pools]))

    def enable_debug_mode(self) -> None:
        self._is_debugging = True

    def debug_dump(self, debug_path: str | os.PathLike[str], *, verbose: bool = True) -> None:
        self.unigraph.debug_dump(debug_path, verbose=verbose and not _is_rehearsal())


class graph:
    """Captures its block into `cuda_graph`."""

    def __init__(
        self,
        cuda_graph: CUDAGraph,
        pool: PoolId | None = None,
        stream: torch.cuda.Stream | None = None,
        capture_error_mode: str = "global",
        enable_annotations: bool = False,
        check_input_liveness: bool = False,
        *,
        annotation_config: dict[str, Any] | None = None,  # only enable_annotations reads it
    ) -> None:
        if not isinstance(cuda_graph, CUDAGraph):
            raise TypeError(
                f"{cuda_graph!r} is not this module's CUDAGraph. Import both from here."
            )
        _refuse(enable_annotations=enable_annotations, check_input_liveness=check_input_liveness)
        self.cuda_graph = cuda_graph
        self._options = pool, stream, capture_error_mode

    def __enter__(self) -> None:
        if not (_is_rehearsal() or is_current_stream_capturing()):
            ug.synchronize(backend="torch")
            torch.cuda.empty_cache()
        self._capture = self.cuda_graph._capturing(*self._options)
        self._capture.__enter__()

    def __exit__(self, *raised: Any) -> None:
        self._capture.__exit__(*raised)


def make_graphed_callables(
    callables: Any,
    sample_args: tuple[Any, ...],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: PoolId | None = None,
    capture_error_mode: str = "global",
    enable_annotations: bool = False,
    num_rng_states: int = USUAL_ROOM,  # `graphed` makes room for all that it finds
) -> Any:
    """A module gets a graphed `forward`, and is returned; a function is returned graphed."""
    _refuse(enable_annotations=enable_annotations)
    _check_rng_states(num_rng_states)
    backend, is_single = _backend(), not isinstance(callables, tuple)
    device_type = "cpu" if _is_rehearsal() else "cuda"
    if torch.is_autocast_enabled(device_type) and torch.is_autocast_cache_enabled():
        raise ug.UnsupportedError(
            "make_graphed_callables does not support the autocast caching. Set "
            "cache_enabled=False, or use ug.graphed, which does."
        )
    shared = (
        None if pool is None else _pool_for(getattr(pool, "id", pool), backend.current_device())
    )
    results = []
    pairs = [(callables, sample_args)] if is_single else zip(callables, sample_args, strict=True)
    with ExitStack() as undo:
        for function, samples in pairs:
            is_module = isinstance(function, torch.nn.Module)
            target = function.forward if is_module else function
            fast = ug.graphed(target, pool=shared, backend=backend, mode=capture_error_mode)
            if is_module:
                undo.callback(setattr, function, "forward", target)
                function.forward = fast
            parameters = list(function.parameters()) if is_module else []
            results.append(function if is_module else fast)
            for _ in range(max(num_warmup_iters, _LEAST_CALLS)):
                _try_out(results[-1], samples, parameters, allow_unused_input)
        undo.pop_all()
    return results[0] if is_single else tuple(results)


def _try_out(
    function: Callable[..., Any], samples: Any, parameters: list[Any], allow_unused: bool
) -> None:
    """A forward and a backward that leave every `.grad` alone."""
    args = tree_map_only(
        torch.Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), samples
    )
    outputs, inputs = (
        [each for each in tree_leaves(tree) if getattr(each, "requires_grad", False)]
        for tree in (function(*args), (args, parameters))
    )
    if outputs and inputs:
        seeds = [torch.zeros_like(each) for each in outputs]
        torch.autograd.grad(outputs, inputs, seeds, allow_unused=allow_unused)


dynamo.keep_out()
