"""What an eager function returned, less the contents of its arrays: what later work relies on."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import nullcontext
from operator import is_
from typing import Any, NamedTuple

from unigraph import trees
from unigraph.backend import Backend, Layout
from unigraph.backend.memory import Imitation, apart, family_of, overlapping, without_broadcast
from unigraph.capture.session import Capture
from unigraph.values import same


class Value(NamedTuple):
    value: Any


class Given(NamedTuple):
    """One of the function's array arguments, or a view of it."""

    number: int
    view: Layout | None  # its address counts from the argument's
    is_apart: bool = False  # to autograd, as a detached array is


class New(NamedTuple):
    layout: Layout
    needs_gradient: bool


class Outcome:
    def __init__(
        self, backend: Backend, result: Any, given: Sequence[Any], closed: Container[int] = ()
    ) -> None:
        """`given` are the arrays that the function got. Objects in `closed` are not opened."""
        self._backend, self._closed = backend, closed
        self.spec, leaves = self.flatten(result)
        self.sources = [self._source(leaf, given) for leaf in leaves]
        self._modes = {at: backend.semantics.mode_for(e) for at, e in enumerate(leaves)}
        layouts = {at: each.layout for at, each in enumerate(self.sources) if type(each) is New}
        lone = self.sources[0] if self.spec is None else None
        self._is_one_array = type(lone) is New and lone.layout.is_dense and not lone.needs_gradient
        self._groups = [
            (group, Imitation(backend, extent, [leaves[at] for at in group]))
            for extent, group in overlapping({at: each.extent for at, each in layouts.items()})
        ]

    def flatten(self, result: Any) -> tuple[trees.TreeSpec, list[Any]]:
        flattener = trees.Flattener(self._closed, objects=True)
        return flattener.add(result), flattener.leaves

    def _source(self, leaf: Any, given: Sequence[Any]) -> Value | Given | New:
        backend = self._backend
        if not backend.owns(leaf):
            return Value(leaf)
        for number, array in enumerate(given):
            if array is leaf:
                return Given(number, None)
        layout = backend.layout(leaf)
        # Two arrays may share a storage here, and have separate copies in a graph.
        extent, extents = layout.extent, [backend.layout(each).extent for each in given]
        within = (
            n for n, e in enumerate(extents) if e.start <= extent.start < extent.stop <= e.stop
        )
        for number in (*within, *range(len(given))):
            if backend.storage(array := given[number]).extent.overlaps(extent):
                start = backend.layout(array).address
                is_apart = family_of(backend, leaf) != family_of(backend, array)
                return Given(number, layout._replace(address=layout.address - start), is_apart)
        semantics = backend.semantics
        return New(layout, semantics.gradients_enabled() and semantics.requires_gradient(leaf))

    def imitate(self, capture: Capture, given: Sequence[Any]) -> tuple[Any, dict[int, Layout]]:
        """A result for the capture to go on with, and where in the pool its new arrays are."""
        backend = self._backend
        buffers: dict[int, Any] = {}
        for group, imitation in self._groups:
            buffers.update(zip(group, imitation.allocate()[0], strict=True))
            capture.memory_tracker.note_allocation(backend.storage(buffers[group[0]]).extent)
        leaves = [
            buffers[at] if isinstance(source, New) else self.resolve(source, given)
            for at, source in enumerate(self.sources)
        ]
        layouts = {at: backend.layout(buffer) for at, buffer in buffers.items()}
        return trees.rebuild(self.spec, leaves), layouts

    def copied(self, copy: Callable[[Layout, Layout], object]) -> dict[int, Any]:
        """Return copies of the new arrays, by position, from the memory where they first lay."""
        arrays: dict[int, Any] = {}
        for group, imitation in self._groups:
            with (self._modes[group[0]] or nullcontext)():
                made, shift = imitation.allocate()
            arrays.update(zip(group, made, strict=True))
            for source in map(without_broadcast, imitation.layouts):
                copy(source._replace(address=source.address + shift), source)
        return arrays

    def resolve(self, source: Value | Given, given: Sequence[Any]) -> Any:
        if isinstance(source, Value):
            return source.value
        array, view = given[source.number], source.view
        if view is None:
            return array
        address = self._backend.layout(array).address + view.address
        base = apart(self._backend, array) if source.is_apart else array
        return self._backend.semantics.view(base, view._replace(address=address))

    def new_arrays(self, result: Any) -> list[Any]:
        """Return the leaves of a result like this one, with None for all but its new arrays.

        Holding these holds no argument, so the function does not seem to have kept one.
        """
        pairs = zip(self.sources, self.flatten(result)[1], strict=True)
        return [leaf if isinstance(source, New) else None for source, leaf in pairs]

    def rebuilt(self, new_arrays: Sequence[Any] | Mapping[int, Any], given: Sequence[Any]) -> Any:
        """Return the result again, from its `new_arrays` and the function's array arguments."""
        leaves = [
            new_arrays[at] if isinstance(source, New) else self.resolve(source, given)
            for at, source in enumerate(self.sources)
        ]
        return trees.rebuild(self.spec, leaves)

    def rebased(
        self, result: Any, given: Sequence[Any], others: Sequence[Any], parts: Mapping[int, Any]
    ) -> Any:
        """Return a result as it would be had the function got the arrays `others`.

        `parts` has what it would have got for each tuple and container, by the id of that.
        """
        flattener = trees.Flattener(trees.AnyOf(self._closed, parts), objects=True)
        spec, leaves = flattener.add(result), flattener.leaves
        sources = [self._source(leaf, given) for leaf in leaves]
        rebased = [
            self.resolve(source, others) if isinstance(source, Given) else parts.get(id(leaf), leaf)
            for source, leaf in zip(sources, leaves, strict=True)
        ]
        return result if all(map(is_, rebased, leaves)) else trees.rebuild(spec, rebased)

    def copies(
        self, result: Any, given: Sequence[Any], buffers: dict[int, Layout]
    ) -> list[tuple[Layout, Layout]] | str:
        """The copies that bring a later result into the buffers; or how it differs."""
        if self._is_one_array and not given and self._backend.owns(result):
            # Most replays come here, so the usual case is told without a walk.
            layout, semantics = self._backend.layout(result), self._backend.semantics
            if layout[1:] == buffers[0][1:] and not semantics.requires_gradient(result):
                return [(buffers[0], layout)]
        spec, leaves = self.flatten(result)
        if spec != self.spec:
            return "its result has another structure"
        found = {}
        for at, (then, leaf) in enumerate(zip(self.sources, leaves, strict=True)):
            now = self._source(leaf, given)
            if isinstance(then, New) and isinstance(now, New):
                found[at] = now.layout
            if how := _difference(then, now):
                return f"{list(trees.leaf_paths(spec, 'its result'))[at]} {how}"
        copies = []
        for group, _ in self._groups:
            if len({found[at].address - buffers[at].address for at in group}) > 1:
                return "the arrays of its result overlap in another way"
            copies += [
                (without_broadcast(buffers[at]), without_broadcast(found[at])) for at in group
            ]
        return copies


def _difference(then: Value | Given | New, now: Value | Given | New) -> str | None:
    if isinstance(then, Value) and isinstance(now, Value):
        is_same = same(then.value, now.value)
    elif isinstance(then, New) and isinstance(now, New):
        old, new = then.layout, now.layout
        is_same = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        is_same &= then.needs_gradient == now.needs_gradient
        if is_same and new.nbytes and not new.steps_like(old):  # a later reshape might copy, or not
            return f"has the strides {new.strides}, and had {old.strides} at the capture"
    else:
        is_same = type(then) is type(now) and then[:2] == now[:2]
    return None if is_same else f"is {_words(now)}, and was {_words(then)} at the capture"


def _words(source: Value | Given | New) -> str:
    if isinstance(source, Value):
        return repr(source.value)[:80]
    if isinstance(source, New):
        more = " that needs gradients" * source.needs_gradient
        return f"a new {source.layout.dtype} array of shape {source.layout.shape}{more}"
    view = f"a view of shape {source.view.shape} on " if source.view else ""
    return f"{view}array argument {source.number + 1}"
