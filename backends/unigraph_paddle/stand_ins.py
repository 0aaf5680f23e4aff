"""Shows Paddle's operators to a handler, by standing in for its C functions for a while.

    with intercepted(handler):
        y = paddle.exp(x)  # calls handler("exp", the real function, (x,), {})

private.py lists what is replaced, and why. A stand-in hands other threads' calls straight to the
real function, and all of them are put back when the last block ends.

A handler decides where an operator runs. Ahead of it there may be a watcher, through which
`graphed` decides whether it runs at all. Only the watcher also sees a few Python functions.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import paddle

from unigraph_paddle import private

Operator = Callable[..., Any]
Handler = Callable[[str, Operator, tuple[Any, ...], dict[str, Any]], Any]


@dataclass
class _Thread:
    """One thread's state. It is an object of its own, since another thread may abort a capture."""

    handler: Handler | None = None
    watcher: Handler | None = None
    is_bypassing: bool = False
    is_guarded: bool = False
    """Whether `graphed` is watching a call on this thread, and guarding what that reads."""
    liftable: int = 0
    """The open `intercepted` blocks whose stand-ins are taken out while guards are read."""
    after_call: ExitStack | None = None
    """In a capture: holds what lasts from the end of the guarded call to the capture's end."""


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


_local = _Local()


class _Audit:
    """Notices kernels that ran outside every stand-in, through a reference to the original."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Paddle's own counting is not safe among threads
        self.listeners: list[list[str]] = []
        self._counts: dict[str, str] = {}
        self._counting = ExitStack()

    @contextmanager
    def listening(self, unseen: list[str]) -> Iterator[None]:
        with self.lock:
            self.report()
            if not self.listeners:
                self._counting.enter_context(private.counting_kernels())
            self.listeners.append(unseen)
        try:
            yield
        finally:
            with self.lock:
                self.report()
                self.listeners = [each for each in self.listeners if each is not unseen]
                if not self.listeners:
                    self._counting.close()

    def report(self) -> None:
        """Tell the listeners of the kernels that ran since the last look."""
        with self.lock:
            before, self._counts = self._counts, private.kernel_counts()
            for unseen in self.listeners:
                unseen += (name for name, now in self._counts.items() if before.get(name) != now)

    def excuse(self) -> None:
        """Forget the kernels that ran since the last look."""
        with self.lock:
            self._counts = private.kernel_counts()

    @contextmanager
    def seen(self) -> Iterator[None]:
        with self.lock:
            self.report()
            try:
                yield
            finally:
                self.excuse()


_audit = _Audit()
listening_for_unseen = _audit.listening


@contextmanager
def bypassed() -> Iterator[None]:
    """Run operators on this thread without showing them to its handler."""
    thread = _local.thread
    was_bypassing, thread.is_bypassing = thread.is_bypassing, True
    try:
        with _audit.seen() if _audit.listeners and not was_bypassing else nullcontext():
            yield
    finally:
        thread.is_bypassing = was_bypassing


@contextmanager
def _with_watcher(watcher: Handler | None) -> Iterator[None]:
    thread = _local.thread
    outer, thread.watcher = thread.watcher, watcher
    try:
        yield
    finally:
        thread.watcher = outer


def past_watcher() -> AbstractContextManager[None]:
    """Send this thread's operators straight to its handler."""
    return _with_watcher(None)


def _stand_in_for(name: str, function: Operator, is_operator: bool = True) -> Operator:
    def operator(*args: Any, **kwargs: Any) -> Any:
        # To some of Paddle's C functions, an empty dict is not the same as no keywords.
        return function(*args, **kwargs) if kwargs else function(*args)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        thread = _local.thread
        if thread.watcher and not thread.is_bypassing:
            return thread.watcher(name, stand_in, args, kwargs)
        handler = None if thread.is_bypassing else thread.handler
        if not (is_operator and (handler or _audit.listeners)):
            return operator(*args, **kwargs)
        with bypassed():
            return handler(name, operator, args, kwargs) if handler else operator(*args, **kwargs)

    stand_in.__name__ = name
    return stand_in


@functools.cache
def _functions() -> dict[int, tuple[Operator, Operator]]:
    """Return each replaced function and its stand-in, by the id of the former."""
    in_python = private.python_methods(private.SCALINGS)  # which are functions of modules too
    return {
        id(each): (each, _stand_in_for(name, each))
        for name, functions in private.operator_functions().items()
        for each in functions
    } | {id(each): (each, _stand_in_for(name, each, False)) for name, each in in_python.items()}


_method_stand_in = functools.cache(_stand_in_for)


class _Place(NamedTuple):
    owner: Any
    """A class, or the dict of a module."""
    name: str
    original: Any
    stand_in: Any

    def swap(self, old: Any, new: Any) -> None:
        """Leaves alone whatever other code has put there meanwhile."""
        if type(self.owner) is dict:
            if self.owner.get(self.name) is old:
                self.owner[self.name] = new
        elif vars(self.owner).get(self.name) is old:
            setattr(self.owner, self.name, new)


class _Places:
    """Places whose stand-ins are in while any thread needs them."""

    def __init__(self, find: Callable[[], list[_Place]]) -> None:
        self._find = find
        self._places: list[_Place] = []
        self._blocks = self._shown = 0
        self._lock = threading.RLock()

    @contextmanager
    def replaced(self) -> Iterator[None]:
        with self._lock:
            self._places = self._places if self._blocks else self._find()
            self._blocks += 1
        try:
            self.show(1)
            yield
        finally:
            with self._lock:
                self._blocks -= 1
                self.show(-1)
                if not self._blocks:
                    self._places = []

    def show(self, more: int) -> bool:
        """Change the number of blocks that need the stand-ins. Return whether any were swapped."""
        with self._lock:
            was_shown, self._shown = self._shown > 0, self._shown + more
            if was_shown == (self._shown > 0):
                return False
            for each in self._places:
                each.swap(*(each.stand_in, each.original)[:: 1 if was_shown else -1])
            return True


def _places_in(namespace: dict[str, Any], names: Any) -> list[_Place]:
    functions = _functions()
    pairs = ((name, functions.get(id(namespace.get(name)))) for name in names)
    return [_Place(namespace, name, *pair) for name, pair in pairs if pair]


_holders: dict[int, tuple[int, list[str]]] = {}
"""By the id of a module's dict: its length, and the names in it that held operators."""


def _in_modules(are_internal: bool) -> list[_Place]:
    """Return the places in Paddle's C modules, which guards skip, or those in all the others."""
    places = []
    for module in list(sys.modules.values()):
        if type(module) is not ModuleType:
            continue
        namespace = vars(module)
        if str(namespace.get("__name__")).startswith("paddle.base.") != are_internal:
            continue
        length, names = _holders.get(id(namespace), (0, []))
        if length != len(namespace):
            names = [each.name for each in _places_in(namespace, list(namespace))]
            _holders[id(namespace)] = len(namespace), names
        if names:
            places += _places_in(namespace, names)
    return places


def _guarded_places() -> list[_Place]:
    places = _in_modules(are_internal=False)
    for name in private.operator_methods():
        method = vars(paddle.Tensor)[name]
        places.append(_Place(paddle.Tensor, name, method, _method_stand_in(name, method)))
    in_python = private.python_methods((*private.CONVERSIONS, *private.SCALINGS))
    for name, method in in_python.items():
        places.append(_Place(paddle.Tensor, name, method, _method_stand_in(name, method, False)))
    return places


_internal = _Places(functools.partial(_in_modules, are_internal=True))
_guarded = _Places(_guarded_places)


@contextmanager
def intercepted(handler: Handler, for_capture: bool = False) -> Iterator[None]:
    """Hand this thread's operators to `handler`, which may call them without being called again.

    Guards would take the stand-ins for a change of state. So a block that starts within a guarded
    call, or `for_capture`, is hidden from them. One around many calls looks the same throughout.
    """
    thread = _local.thread
    outer, is_liftable = (thread.handler, thread.after_call), for_capture or thread.is_guarded
    with _internal.replaced(), _guarded.replaced():
        try:
            thread.liftable += is_liftable
            with ExitStack() as after_call:
                thread.handler, thread.after_call = handler, after_call if for_capture else outer[1]
                yield
        finally:
            thread.handler, thread.after_call = outer
            thread.liftable -= is_liftable


@contextmanager
def watched(watcher: Handler) -> Iterator[None]:
    """Hand this thread's calls to `watcher` first, within a `guarded_call`.

    It gets the stand-in itself, which stays callable for good, and runs it `past_watcher`.
    """
    thread = _local.thread
    with _internal.replaced(), _guarded.replaced(), _with_watcher(watcher):
        try:
            thread.liftable += 1
            yield
        finally:
            thread.liftable -= 1


def is_intercepting() -> bool:
    return _local.thread.handler is not None


@contextmanager
def guarded_call() -> Iterator[None]:
    """Surround a call that `graphed` watches. Its guards are checked before its capture ends."""
    thread = _local.thread
    was_guarded, thread.is_guarded = thread.is_guarded, True
    try:
        yield
    finally:
        thread.is_guarded = was_guarded
        if not was_guarded and thread.after_call:
            thread.after_call.enter_context(lifted())


def lifted() -> AbstractContextManager[object]:
    """Put back what guards can see, for as long as they look."""
    return _lifted(_local.thread) if _local.thread.liftable else nullcontext()


@contextmanager
def _lifted(thread: _Thread) -> Iterator[None]:
    blocks, thread.liftable = thread.liftable, 0
    is_audited = _audit.listeners and not thread.is_bypassing
    if is_audited:
        _audit.report()
    try:
        _guarded.show(-blocks)
        yield
    finally:
        if _guarded.show(blocks) and is_audited:
            _audit.excuse()  # only other threads ran operators meanwhile
        thread.liftable = blocks


@functools.cache
def pass_self_test() -> bool:
    """Return whether a function, a method and each kind of read are intercepted on this release."""
    seen: list[str] = []

    def note(name: str, operator: Operator, args: Any, kwargs: Any) -> Any:
        seen.append(name)
        with past_watcher():
            return operator(*args, **kwargs)

    try:
        with paddle.no_grad(), private.on_host(), intercepted(note):
            paddle.Tensor()
            (tensor := paddle.empty([1], "int32"))[:1].numpy()
            with watched(note):
                tensor.item()
    except Exception:  # a release that differs may raise anything
        return False
    return {"__init__", "empty", "_getitem_dygraph", "numpy", "item"} <= set(seen)
