"""How a replay makes its result again: what is copied out, and what is someone else's."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol, TypeVar

from unigraph import trees
from unigraph.backend import Array, Backend, Extent, Layout, wrappers
from unigraph.backend.memory import (
    Imitation,
    Index,
    apart,
    family_of,
    overlapping,
    without_broadcast,
)
from unigraph.backend.operand import Operand
from unigraph.capture.session import Capture
from unigraph.runner.fallback import Code, Refusal, refusal
from unigraph.runner.guards.guard import namespace_of
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.host.script import Frame
from unigraph.runner.host.tracers import Tracer
from unigraph.runner.replay.wrapped_results import require_rebuildable
from unigraph.runner.state import gradients
from unigraph.values import is_plain_type

T = TypeVar("T")


class Constant(NamedTuple):
    value: Any


class Argument(NamedTuple):
    leaf: int


class ArgumentView(NamedTuple):
    leaf: int
    layout: Layout  # its address counts from the argument's
    family: int | None  # None for its base's own
    backend: Backend


class StateView(NamedTuple):
    base: Any
    layout: Layout
    family: int | None
    backend: Backend


class Earlier(NamedTuple):
    """The same object as an earlier leaf of the result."""

    position: int


class Fresh(NamedTuple):
    """An array that the graph computes."""

    layout: Layout


class Computed(NamedTuple):
    """A value that the script computes, or reads from the device."""

    register: int


class Handed(NamedTuple):
    """Where a replay has the copy of a `Fresh` array that it has given to a host call."""

    register: int
    leaf: int
    is_same: bool  # or the result is another array over that memory


Source = Computed | Constant | Argument | ArgumentView | StateView | Earlier | Fresh


class Given(Protocol):
    """What the function got in place of the caller's arrays."""

    originals: dict[int, Any]

    def leaves(self) -> list[Any]: ...

    def require_unnamed(self, values: Iterable[tuple[str, Any]]) -> None: ...


class Outputs:
    def __init__(self, result: Any, capture: Capture, given: Given, guards: GuardSet) -> None:
        self._leader, self._libraries = capture.backend, capture.libraries
        leaves = given.leaves()
        self._arguments = {id(leaf): number for number, leaf in reversed(list(enumerate(leaves)))}
        older = {*guards.ids, *self._arguments}
        flattener = trees.Flattener(older, objects=True, unwrap=wrappers.unwrap)
        self.spec = flattener.add(result)
        require_rebuildable(self._leader, flattener, leaves, guards, older)
        namespaces = {id(namespace_of(each)) for each in leaves if trees.is_rebuildable(type(each))}
        if not namespaces.isdisjoint(map(id, flattener.containers)):
            raise refusal(Code.RESULT, "it hands on an argument's __dict__", "Hand on the argument")
        self.build = trees.builder(self.spec)
        self.sources: list[Source] = []
        self.arrays: dict[int, Any] = {}
        """The graph's own output arrays, by position. Holding them keeps their memory its own."""
        self.positions: dict[int, int] = {}
        """Where each array first stands, by its id in the capture."""
        self.handed: dict[int, Handed] = {}
        """The results that share memory with what a host call keeps, by position."""
        self._made: list[Any] = []
        inputs = {n: Operand.of(leaf) for n, leaf in enumerate(leaves) if self._has_memory(leaf)}
        self._inputs = Index((each.storage.extent, (n, each)) for n, each in inputs.items())
        self._state = Index((each.storage.extent, each.array) for each in guards.arrays)
        paths = list(trees.leaf_paths(self.spec, "result"))
        keys = (("a key of result", key) for key in trees.keys_in(self.spec))
        given.require_unnamed([*zip(paths, flattener.leaves, strict=True), *keys])
        for position, (leaf, path) in enumerate(zip(flattener.leaves, paths, strict=True)):
            if not self._owner(leaf) or id(leaf) in self._arguments:
                self.sources.append(self._other(leaf, path, guards))
            elif id(leaf) in guards.ids or id(leaf) in given.originals:
                self.sources.append(Constant(given.originals.get(id(leaf), leaf)))
            elif self.positions.setdefault(id(leaf), position) != position:
                self.sources.append(Earlier(self.positions[id(leaf)]))
            else:
                self.sources.append(self._array(leaf, path, capture))
                self._made.append(leaf)
                if isinstance(self.sources[-1], Fresh):
                    self.arrays[position] = leaf
        del self._inputs, self._state
        layouts = {
            at: each.layout for at, each in enumerate(self.sources) if isinstance(each, Fresh)
        }
        self._template = [each.value if type(each) is Constant else None for each in self.sources]
        self._others = [e for e in enumerate(self.sources) if type(e[1]) not in (Fresh, Constant)]
        self.groups = [
            (positions, self._imitation(extent, [self.arrays[at] for at in positions]))
            for extent, positions in overlapping({at: each.extent for at, each in layouts.items()})
        ]
        self.copies = {at: without_broadcast(each) for at, each in layouts.items() if each.nbytes}
        self._modes = {
            first: imitation.backend.semantics.mode_for(self.arrays[first])
            for (first, *_), imitation in self.groups
        }

    def _owner(self, value: Any) -> Backend | None:
        return next((each for each in self._libraries if each.owns(value)), None)

    def _has_memory(self, value: Any) -> bool:
        return bool((owner := self._owner(value)) and not owner.semantics.is_wrapper(value))

    def _imitation(self, extent: Extent, arrays: list[Any]) -> Imitation:
        backend, *others = set(map(self._owner, arrays))
        if others or not backend:
            raise refusal(Code.RESULT, "results of two libraries share memory", "Return one")
        return Imitation(backend, extent, arrays)

    def moved(self, layouts: Mapping[int, Layout], arrays: dict[int, Any]) -> Outputs:
        """Return the same outputs for a graph that computes its new arrays at other addresses."""
        moved = copy.copy(self)
        moved.arrays = arrays
        moved.sources = [
            Fresh(layouts[at]) if at in layouts else each for at, each in enumerate(self.sources)
        ]
        moved.groups = [
            (positions, imitation.moved([layouts[at] for at in positions]))
            for positions, imitation in self.groups
        ]
        moved.copies = {at: without_broadcast(layouts[at]) for at in self.copies}
        return moved

    def take_made(self) -> list[Any]:
        """The result's new arrays and views, as the capture made them."""
        made, self._made = self._made, []
        return made

    def has_aliases(self, positions: list[int]) -> bool:
        chosen = set(positions)
        is_fresh = all(isinstance(self.sources[at], Fresh) for at in chosen)
        return not is_fresh or any(len(chosen.intersection(each)) > 1 for each, _ in self.groups)

    def _other(self, leaf: Any, path: str, guards: GuardSet) -> Source:
        kind: type = type(leaf)
        if is_plain_type(kind) or issubclass(kind, ModuleType):
            return Constant(leaf)
        if id(leaf) in self._arguments:
            return Argument(self._arguments[id(leaf)])
        if issubclass(kind, Tracer):
            return Computed(leaf.register)
        if id(leaf) in guards.ids or _holds_nothing_of_the_call(leaf):
            return Constant(leaf)
        raise refusal(
            Code.RESULT,
            f"{path} is a {kind.__name__}, which a replay cannot make again",
            "Return device arrays and plain values, in containers or dataclasses",
        )

    def _array(self, leaf: Any, path: str, capture: Capture) -> Source:
        backend = self._owner(leaf) or self._leader
        semantics = backend.semantics
        autograd = semantics.autograd if backend is self._leader else None
        needs_gradient = semantics.requires_gradient(leaf) and semantics.gradients_enabled()
        if needs_gradient and not autograd:
            raise Refusal(gradients.unsupported())
        if needs_gradient and autograd and not autograd.has_history(leaf):
            raise refusal(
                Code.RESULT,
                f"{path} is a new leaf that needs gradients",
                "Make it outside the call",
            )
        try:
            layout, storage = backend.layout(leaf), backend.storage(leaf)
        except (TypeError, RuntimeError) as error:
            raise refusal(
                Code.RESULT, f"{path} has no plain layout", str(error).rstrip(".")
            ) from None
        if not semantics.can_copy(leaf) or layout.device != capture.device.index:
            raise refusal(
                Code.RESULT,
                f"{path} is of a subclass, has attributes, or is on another device",
                "Return plain arrays on the arguments' device",
            )
        capture.admits(backend)
        if view := self._view_source(backend, leaf, layout):
            return view
        if not autograd and semantics.requires_gradient(leaf):  # the call has turned them on
            raise Refusal(gradients.unsupported())
        if not capture.memory_tracker.allocated(storage.extent.start):
            capture.program.keep(*storage)
        return Fresh(layout)

    def _view_source(
        self, backend: Backend, leaf: Any, layout: Layout
    ) -> ArgumentView | StateView | None:
        family = family_of(backend, leaf)

        def family_beside(base: Any) -> int | None:
            is_kin = not backend.owns(base) or family_of(backend, base) == family
            return None if is_kin else family

        views: list[ArgumentView | StateView] = [
            ArgumentView(
                number,
                layout._replace(address=layout.address - each.layout.address),
                family_beside(each.array),
                backend,
            )
            for number, each in self._inputs.overlapping(layout.extent)
        ]
        views = views or [
            StateView(array, layout, family_beside(array), backend)
            for array in self._state.overlapping(layout.extent)
        ]
        return min(views, key=lambda view: view.family is not None, default=None)

    def in_mode_of(self, position: int, allocate: Callable[[], T]) -> Callable[[], T]:
        """Return an allocator that runs in the mode in which the call made a group of arrays."""
        mode = self._modes[position]
        return partial(_within, mode, allocate) if mode else allocate

    def allocate(self, copy: Callable[[Layout, Layout], None]) -> dict[int, Any]:
        """The caller's own copies of the graph's outputs."""
        arrays: dict[int, Any] = {}
        for positions, imitation in self.groups:
            made, shift = self.in_mode_of(positions[0], imitation.allocate)()
            arrays.update(zip(positions, made, strict=True))
            for layout in filter(None, map(self.copies.get, positions)):
                copy(layout._replace(address=layout.address + shift), layout)
        return arrays

    def leaves(self, arguments: list[Any], arrays: dict[int, Any], frame: Frame) -> list[Any]:
        leaves = self._template.copy()
        for position, array in arrays.items():
            leaves[position] = array
        for position, (register, leaf, is_same) in self.handed.items():
            array = frame[register].leaves[leaf]
            leaves[position] = array if is_same else apart(self._leader, array)
        bases: dict[int, Any] = {}
        for position, source in self._others:
            match source:
                case Computed(register):
                    leaves[position] = frame[register]
                case Argument(leaf):
                    leaves[position] = arguments[leaf]
                case Earlier(earlier):
                    leaves[position] = leaves[earlier]
                case StateView(base, layout, family, backend):
                    leaves[position] = _view(backend, base, layout, family, bases)
                case ArgumentView(leaf, layout, family, backend):
                    address = Operand.of(arguments[leaf]).layout.address + layout.address
                    layout = layout._replace(address=address)
                    leaves[position] = _view(backend, arguments[leaf], layout, family, bases)
        return leaves


def _within(mode: Callable[[], AbstractContextManager[object]], allocate: Callable[[], T]) -> T:
    with mode():
        return allocate()


def _view(
    backend: Backend, base: Any, layout: Layout, family: int | None, bases: dict[int, Any]
) -> Any:
    """With no history: it may have been detached, and if not, the tape gives it one."""
    if not backend.owns(base):  # another library has lent the memory
        return backend.adopt(Array(backend, layout, Operand.of(base).storage))
    if family is not None:
        is_first, base = family not in bases, bases.setdefault(family, apart(backend, base))
        if is_first and backend.semantics.autograd and backend.layout(base) == layout:
            return base  # what `detach` gives is no view, and may be detached again in place
    elif backend.semantics.requires_gradient(base):
        base = apart(backend, base)
    return backend.semantics.view(base, layout)


def _holds_nothing_of_the_call(value: Any) -> bool:
    """For a function or class, which the call may have made."""
    if type(value) is not FunctionType:
        return issubclass(type(value), type) and "<locals>" not in value.__qualname__
    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    kinds: list[type] = [type(each) for each in (*defaults, *vars(value).values())]
    return not value.__closure__ and all(map(is_plain_type, kinds))
