"""`graphed`, and the object that stands in for the function or module."""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, Generic, ParamSpec, Protocol, Self, TypeVar, cast, overload

from unigraph.backend.compilers import keep_compilers_out
from unigraph.driver import cupti
from unigraph.runner import methods
from unigraph.runner.buckets.dispatch import BucketRunner
from unigraph.runner.host.script import GuardFailure
from unigraph.runner.options import Given, Options
from unigraph.runner.replay.breaks import ReplayDiverged
from unigraph.runner.runner import Runner
from unigraph.runner.stats import Stats

P = ParamSpec("P")
Keywords = ParamSpec("Keywords")
R = TypeVar("R")


class Graphed(Generic[P, R]):
    """Calls replay a graph where they can. All other attributes are the wrapped object's."""

    __wrapped__: Callable[P, R]
    _unigraph_dispatcher: Runner
    _unigraph_options: dict[str, Any]
    _unigraph_fast_path: Any

    def __init__(self, function: Callable[P, R], options: dict[str, Any]) -> None:
        keep_compilers_out()
        on_mismatch = functools.partial(_report_mismatch, weakref.ref(self))
        chosen = Options(**options)
        dispatcher = (BucketRunner if chosen.buckets else Runner)(function, chosen, on_mismatch)
        own = {
            "__wrapped__": function,
            "_unigraph_dispatcher": dispatcher,
            "_unigraph_options": options,
        }
        for name in ("__module__", "__doc__", "__annotations__"):
            own[name] = getattr(function, name, None)
        vars(self).update(
            own,
            _unigraph_fast_path=dispatcher.fast_path,
            __signature__=dispatcher.parameters.signature,
        )

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if cupti.lingering:
            return cast(R, self._unigraph_dispatcher.call_beside_cupti(args, kwargs))
        fast_path = self._unigraph_fast_path
        try:  # Runner.call, without the cost of a call
            result: R = fast_path.attempt(args, kwargs)
        except (ReplayDiverged, GuardFailure) as raised:
            stop = raised
        else:
            return self._unigraph_dispatcher.miss(args, kwargs) if result is fast_path else result
        return cast(R, self._unigraph_dispatcher.after_stop(stop, args, kwargs))

    def stats(self) -> Stats:
        self._unigraph_dispatcher.parts.give_warnings()
        return self._unigraph_dispatcher.stats()

    def freeze(self) -> None:
        """Stop checking state, which the caller promises to leave alone, and capture no more.

        Only a call that had come twice, and was still waiting for its graph, gets one later.
        """
        self._unigraph_dispatcher.freeze()

    def clear(self) -> None:
        """Drop every graph and decision, give the memory back, and undo `freeze`."""
        self._unigraph_dispatcher.clear()

    def capture_buckets(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Capture every bucket now, largest first, by calling with the arguments resized.

        These are real calls: they write to static arguments and state as any other does.
        """
        dispatcher = self._unigraph_dispatcher
        if not isinstance(dispatcher, BucketRunner):
            raise ValueError(
                "There are no buckets to capture. Give graphed buckets=ug.Buckets(...)."
            )
        dispatcher.capture_all(dispatcher.flatten(args, kwargs))

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Graphed[..., R]: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, FunctionType)
        return MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        if name in ("__wrapped__", "__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        wrapped = self.__wrapped__
        value = getattr(wrapped, name)
        is_method = isinstance(value, MethodType) and value.__self__ is wrapped
        return methods.through(self, value) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"graphed({self.__wrapped__!r})"

    def __copy__(self) -> Graphed[P, R]:
        copied = copy.copy(self.__wrapped__)
        return self if copied is self.__wrapped__ else _wrap(copied, self._unigraph_options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        name = getattr(self.__wrapped__, "__qualname__", "")
        if getattr(inspect.getmodule(self.__wrapped__), name, None) is self:
            return name  # a decorated function goes by its name
        options: Any = {**self._unigraph_options, "pool": None}  # a copy gets memory of its own
        options["backend"] = getattr(options.get("backend"), "name", options.get("backend"))
        return _wrap, (self.__wrapped__, options)


class _GraphedObject(Graphed[P, R]):
    """Passes for a module, so that it can take the module's place inside another."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    _call_impl = Graphed.__call__  # where a compiler enters an FX module

    def __dir__(self) -> list[str]:
        return [*dir(self.__wrapped__), "capture_buckets", "clear", "freeze", "stats"]

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__wrapped__)  # type: ignore[call-overload,no-any-return]

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]  # type: ignore[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__wrapped__[key] = value  # type: ignore[index]


class _UnlessTaken:
    """One of the wrapper's methods, which yields to the wrapped object's attribute of that name."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        name = self._method.__name__
        if wrapper is not None and hasattr(wrapper.__wrapped__, name):
            return wrapper.__getattr__(name)
        return self._method.__get__(wrapper, owner)


for _name in ("stats", "freeze", "clear"):
    setattr(Graphed, _name, _UnlessTaken(getattr(Graphed, _name)))


def dispatcher_of(value: object) -> Runner | None:
    """Of a graphed function, module or bound method."""
    wrapper: Any = value.__func__ if type(value) is MethodType else value
    return wrapper._unigraph_dispatcher if issubclass(type(wrapper), Graphed) else None


def _report_mismatch(wrapper: weakref.ref[Graphed[Any, Any]], eager: Any, graph: Any) -> None:
    alive = wrapper()
    assert alive is not None and alive._unigraph_dispatcher.options.on_verify
    alive._unigraph_dispatcher.options.on_verify(alive, eager, graph)


def _wrap(function: Callable[P, R], options: dict[str, Any]) -> Graphed[P, R]:
    if issubclass(type(function), Graphed):
        function = function.__wrapped__  # type: ignore[attr-defined]
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"graphed takes a function, a method or a module, and got {function!r}.")
    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(function) for test in tests):
        raise TypeError(
            "A generator or coroutine cannot be graphed. Graph the step that it repeats."
        )
    return (_GraphedObject if hasattr(function, "forward") else Graphed)(function, options)


class _Decorator(Protocol[Keywords]):
    @overload
    def __call__(  # type: ignore[overload-overlap]  # the keywords hold no `fn`
        self, fn: Callable[P, R], *_: Keywords.args, **options: Keywords.kwargs
    ) -> Graphed[P, R]: ...

    @overload
    def __call__(
        self, *_: Keywords.args, **options: Keywords.kwargs
    ) -> Callable[[Callable[P, R]], Graphed[P, R]]: ...


def _with_keywords_of(_: Callable[Keywords, object]) -> Callable[[Any], _Decorator[Keywords]]:
    """Tells type checkers what `**options` holds, and changes nothing."""
    return lambda function: function


@_with_keywords_of(Given)
def graphed(fn: Any = None, **options: Any) -> Any:
    """Wrap a function, method or module so that its calls replay CUDA graphs.

    N calls give the results and the effects of N calls of `fn`. Where a graph cannot keep that
    promise, the call is captured again, or runs eagerly with a warning that says why.
    Without `fn`, this gives a decorator.

    Options, with their defaults:

    warmup=1
        Eager calls before a capture. Calls that set something up do not count.
    outputs='owned'
        'borrowed' skips the copy of the results, which are then valid only until the next replay
        in the same pool.
    static=()
        Names of arguments to use in place and not copy, such as a large cache. Parameters always
        are.
    split_ops=()
        PyTorch operators, or names such as 'ns::attention', to run eagerly between graphs.
    buckets=None
        A `Buckets`: pads one axis up to the next of a few sizes, so that a few graphs serve all.
    max_graphs=None
        How many graphs to keep. The one that has gone longest unused makes room. None keeps as
        many as take about 1 GiB of the host's memory.
    max_bytes=None
        A bound on the memory of all its pools, checked after each capture. Pools that outgrow it
        are dropped, and a graph that exceeds it alone runs eagerly.
    fallback=None
        For a call that cannot be graphed: 'warn' or 'silent' runs it eagerly, and 'raise' gives a
        `CaptureError`. None means $UNIGRAPH_FALLBACK, or else 'warn'.
    verify=0
        With N, compares every Nth replay with an eager call from the same inputs, state and
        seeds. A mismatch is a `VerificationError`.
    rtol=None
        The relative tolerance of `verify`. None means that of `torch.testing` for the dtype.
    atol=None
        The absolute tolerance of `verify`, with the same default.
    on_verify=None
        Called as `on_verify(graphed, eager_result, graph_result)` in place of that error.
    optimize=None
        Fuses kernels, and runs independent ones in parallel, where that is faster. True does it at
        each capture, False never, and None once a graph's replays have saved enough time.
    pool=None
        A `Pool` of memory to share with other functions; call the largest size first. None gives
        it one of its own on each device.
    mode=None
        Whose unsafe CUDA calls end a capture: the capturing thread's ('thread_local'), any
        thread's ('global'), or nobody's ('relaxed'). None means as configured.
    backend=None
        A backend, or its name, such as 'torch'. None leaves the choice to unigraph.
    """
    if fn is None:
        Options(**options)
        return functools.partial(_wrap, options=options)
    return _wrap(fn, options)
