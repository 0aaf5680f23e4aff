"""Tests whether a call is of one family, in a quarter of the time that making its key takes.

A decoder's cache has hundreds of leaves, and is matched for each token. So the test is written out
as straight code, from one sample's structure.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from unigraph import trees
from unigraph.backend import Backend
from unigraph.runner.replay.native.arrays import likeness_test
from unigraph.runner.sizes.sample import Parts, Sample
from unigraph.values import is_number, is_plain_type, same

Matcher = Callable[[tuple[Any, ...], dict[str, Any]], Parts | None]


class _Unmatchable(Exception):
    """The arguments have a container or a repeat that a matcher has no test for."""


def matcher_of(sample: Sample, backend: Backend) -> Matcher | None:
    """Return the test for a sample's family; or None, if its arguments are not plain enough."""
    arguments = sample.arguments
    if sample.slots or sample.sealed or arguments.closed:
        return None
    writer = _Writer(sample, backend)
    try:
        names = [writer.name() for _ in arguments.spec.children]
        writer.require(f"len(args) == {len(sample.args)}")
        writer.require(f"tuple(kwargs) == {writer.constant(tuple(sample.kwargs))}")
        writer.text.append(f"[{', '.join(names)}] = *args, *kwargs.values()")
        for name, spec in zip(names, arguments.spec.children, strict=True):
            writer.add(name, spec)
        return writer.compiled()
    except _Unmatchable:
        return None


class _Writer:
    """Writes a matcher's source, with one test for each container and leaf."""

    def __init__(self, sample: Sample, backend: Backend) -> None:
        self.text: list[str] = []
        self._samples, self._backend = iter(sample.arguments.leaves), backend
        self._objects = set(map(id, sample.objects))
        self._namespace: dict[str, Any] = {"__name__": __name__, "same": same, "Parts": Parts}
        self._parts = Parts([], [], [])  # by their names
        self._arrays: dict[str, Any] = {}
        self._count = 0

    def name(self) -> str:
        self._count += 1
        return f"x{self._count}"

    def constant(self, value: Any) -> str:
        self._namespace[name := self.name()] = value
        return name

    def require(self, test: str) -> None:
        self.text.append(f"if not ({test}): return None")

    def add(self, name: str, spec: trees.TreeSpec) -> None:
        if spec is None:
            self._add_leaf(name, next(self._samples))
            return
        if not isinstance(spec, trees.Branch):
            raise _Unmatchable
        kind, names = spec.kind, [self.name() for _ in spec.children]
        self.require(f"type({name}) is {self.constant(kind)}")
        if kind in (tuple, list):
            self.require(f"len({name}) == {len(names)}")
            items = name
        elif kind is dict and all(type(each) is str for each in spec.keys or ()):
            self.require(f"tuple({name}) == {self.constant(spec.keys)}")
            items = f"{name}.values()"
        elif trees.is_record(kind) and not trees.slot_names(kind):
            self.require(f"tuple({name}.__dict__) == {self.constant(spec.attributes)}")
            items = f"{name}.__dict__.values()"
        else:
            raise _Unmatchable
        self.text.append(f"[{', '.join(names)}] = {items}")
        if kind is not tuple:
            self._parts.containers.append(name)
        elif names:
            self._parts.tuples.append(name)
        for each, child in zip(names, spec.children, strict=True):
            self.add(each, child)

    def _add_leaf(self, name: str, leaf: Any) -> None:
        self._parts.leaves.append(name)
        if is_number(leaf):
            self.require(f"type({name}) is {self.constant(type(leaf))}")
        elif is_plain_type(type(leaf)):
            self.require("{0} is {1} or same({0}, {1})".format(name, self.constant(leaf)))
        elif id(leaf) not in self._objects:
            self._arrays[name] = leaf
        elif type(leaf).__weakrefoffset__:  # the family goes as it dies
            self.require(f"{name} is {self.constant(weakref.ref(leaf))}()")
        else:
            raise _Unmatchable

    def compiled(self) -> Matcher:
        semantics, arrays, parts = self._backend.semantics, self._arrays, self._parts
        if len(set(map(id, arrays.values()))) < len(arrays):
            raise _Unmatchable
        traits = self.constant(list(map(semantics.traits_of, arrays.values())))
        self.text.append(f"arrays = ({''.join(f'{each}, ' for each in arrays)})")
        self.require(
            f"{self.constant(likeness_test(self._backend, list(arrays.values())))}(arrays) or "
            f"list(map({self.constant(semantics.traits_of)}, arrays)) == {traits} and "
            f"all(map({self.constant(semantics.can_copy)}, arrays))"
        )
        distinct = [*arrays, *parts.containers, *parts.tuples]
        # As unique as `id`, whose audit event is slow once any library has added a hook.
        identity = self.constant(object.__hash__)
        self.require(f"len(set(map({identity}, [{', '.join(distinct)}]))) == {len(distinct)}")
        lists = ", ".join(f"[{', '.join(each)}]" for each in parts)
        source = "\n    ".join(("def match(args, kwargs):", *self.text, f"return Parts({lists})"))
        exec(compile(source, "<matcher>", "exec"), self._namespace)
        matcher: Matcher = self._namespace.pop("match")
        return matcher
