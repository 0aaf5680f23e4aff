"""Flattens nested arguments and results into leaves and a hashable spec, and rebuilds them."""

from __future__ import annotations

import dataclasses
import enum
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator
from functools import partial
from operator import itemgetter
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

from unigraph.class_cache import per_class
from unigraph.values import is_plain_type, token

_HEAP_TYPE = 1 << 9
_UNSET = object()
_DEEPEST = 64  # below that, as in a linked list, a container counts as an object


@dataclasses.dataclass(frozen=True)
class Wrapping:
    """All that there is to a wrapper array, other than the arrays that it holds."""

    form: Hashable
    wrap: Callable[[list[Any]], Any] = dataclasses.field(compare=False)
    """Makes such a wrapper around some arrays."""
    objects: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    """The ids of the objects in its metadata of which such a wrapper gets copies."""
    mutable: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    """The ids of the containers and objects in its metadata that a program may change."""


Unwrapped = tuple[Wrapping, dict[str, Any]]
"""A wrapper that is taken apart. Its inner arrays go by name."""


class Branch(NamedTuple):
    """A container: its items come first in `children`, then its attributes."""

    kind: type
    keys: tuple[Any, ...] | None  # a mapping's
    key_tokens: tuple[object, ...]
    attributes: tuple[str, ...]
    children: tuple[TreeSpec, ...]
    wrapping: Wrapping | None = None
    """For a wrapper array, whose `attributes` are its inner arrays."""


TreeSpec = Branch | int | None
"""None is a leaf. An int is a mutable container that was met before, by order of meeting."""


@per_class
def slot_names(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    )


@per_class
def is_data(kind: type) -> bool:
    """Whether instances are containers, as opposed to objects with a life of their own."""
    if kind in (tuple, list, dict, slice, SimpleNamespace):
        return True
    # The death of a copy would run `__del__`.
    if not {"__call__", "__del__"}.isdisjoint(dir(kind)) or issubclass(kind, enum.Enum):
        return False
    if issubclass(kind, tuple | list | dict):
        return True
    # Any other base in C, such as a deque, has contents that are no attributes.
    has_fields = dataclasses.is_dataclass(kind) or issubclass(kind, UserDict)
    return has_fields and _allocator(kind) is object.__new__


def looks_like_array(kind: type) -> bool:
    return hasattr(kind, "__dlpack__") or (hasattr(kind, "data_ptr") and not hasattr(kind, "keys"))


@per_class
def may_wrap(kind: type) -> bool:
    """Whether a class is a subclass of a library's array, as that of a wrapper array is."""
    return any(hasattr(base, "__dlpack__") for base in kind.__mro__[1:])


def is_record(kind: type) -> bool:
    """Whether instances are ordinary objects, which may be opened like containers."""
    return is_rebuildable(kind) and not (is_data(kind) or is_plain_type(kind))


@per_class
def is_rebuildable(kind: type) -> bool:
    """Whether an instance is nothing more than its attributes."""
    in_python = all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1])
    members = dir(kind)
    # One with `__index__` stands for a number, as a symbolic size does for that of some array.
    is_inert = {"__del__", "__call__", "__index__"}.isdisjoint(members)
    is_array = looks_like_array(kind)
    return in_python and kind.__new__ is object.__new__ and is_inert and not is_array  # type: ignore[comparison-overlap]


class AnyOf:
    """A union of sets of ids, which copies none of them."""

    def __init__(self, *sets: Container[int]) -> None:
        self._sets = sets

    def __contains__(self, item: object) -> bool:
        return any(item in each for each in self._sets)


class Flattener:
    """Takes nested containers apart into their leaves and a spec.

    `objects` also opens ordinary objects: all, or those of some `kinds`.

    Whatever is in `closed`, by id, stays a leaf, and so do objects of a class that `is_atom`.
    Wrapper arrays are opened only with `unwrap`, which gives None for any other value.
    """

    def __init__(
        self,
        closed: Container[int] = (),
        objects: bool = False,
        kinds: Container[type] = (),
        unwrap: Callable[[Any], Unwrapped | None] | None = None,
        is_atom: Callable[[type], bool] | None = None,
    ) -> None:
        self.leaves: list[Any] = []
        self.containers: list[Any] = []
        """The mutable containers, in order of meeting."""
        self.tuples: list[Any] = []
        """The tuples that are not empty."""
        self.wrappers: list[Any] = []
        self.unwrapped: list[Unwrapped] = []
        """What each of the `wrappers` was made of."""
        self._closed, self._unwrap, self._is_atom = closed, unwrap, is_atom
        self._objects, self._kinds = objects, kinds
        self._met: dict[int, int] = {}

    def add(self, value: Any, depth: int = 0) -> TreeSpec:
        kind: type = type(value)
        opens = is_data(kind) or kind in self._kinds or (self._objects and is_record(kind))
        opens = opens and depth < _DEEPEST and not (self._is_atom and self._is_atom(kind))
        keys = _stored_keys(value) if opens and isinstance(value, dict) else None
        if not opens or id(value) in self._closed or not all(map(_is_plain_key, keys or ())):
            if self._unwrap and may_wrap(kind) and (spec := self._add_wrapper(value)) is not None:
                return spec
            self.leaves.append(value)
            return None
        if kind is slice:
            items: Any = (value.start, value.stop, value.step)
        elif isinstance(value, tuple):
            items = tuple.__iter__(value)
            self.tuples += [value] * bool(tuple.__len__(value))
        elif id(value) in self._met:
            return self._met[id(value)]
        else:
            self._met[id(value)] = len(self._met)
            self.containers.append(value)
            items = (
                list.copy(value)
                if isinstance(value, list)
                else [dict.__getitem__(value, key) for key in keys or ()]
            )
        attributes = {} if kind in (tuple, list, dict) else _attributes(value)
        children = tuple([self.add(child, depth + 1) for child in (*items, *attributes.values())])
        return Branch(kind, keys, tuple(map(_key_token, keys or ())), tuple(attributes), children)

    def _add_wrapper(self, value: Any) -> TreeSpec:
        if id(value) in self._met:
            return self._met[id(value)]
        if not self._unwrap or id(value) in self._closed or not (found := self._unwrap(value)):
            return None
        wrapping, inner = found
        self._met[id(value)] = len(self._met)
        self.wrappers.append(value)
        self.unwrapped.append(found)
        children = tuple(map(self.add, inner.values()))
        return Branch(type(value), None, (), tuple(inner), children, wrapping)


def _stored_keys(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    """Return a dict's keys, whatever its subclass shows. `_rebuild` goes past the subclass too."""
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    return tuple(base.__iter__(mapping))


def _is_plain_key(key: Any) -> bool:
    kind: type = type(key)
    return all(map(_is_plain_key, key)) if kind is tuple else is_plain_type(kind)


def _key_token(key: Any) -> object:
    return tuple(map(_key_token, key)) if type(key) is tuple else token(key)


def _attributes(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    names = (*slot_names(kind), *(["default_factory"] if isinstance(value, defaultdict) else ()))
    slots = {name: each for name in names if (each := _stored(value, name, _UNSET)) is not _UNSET}
    namespace: dict[str, Any] = _stored(value, "__dict__", {})
    # A dict may be its own namespace, so that its items read as attributes.
    return slots | ({"__dict__": value} if namespace is value else namespace)


def _stored(value: Any, name: str, default: Any) -> Any:
    """Return an attribute without asking `__getattr__`, which may answer to any name."""
    try:
        return object.__getattribute__(value, name)
    except AttributeError:
        return default


def rebuild(spec: TreeSpec, leaves: list[Any]) -> Any:
    """Return the value that a spec and its leaves describe.

    No constructor runs, so none can repeat an effect or reject a value.
    """
    return _rebuild(spec, iter(leaves).__next__, [])


def builder(spec: TreeSpec) -> Callable[[list[Any]], Any]:
    """Return a function that does as `rebuild`, and is quicker for a spec that is used often."""
    return partial(rebuild, spec) if list(repeats_in(spec)) else _builder(spec, 0)[0]


def _builder(spec: TreeSpec, start: int) -> tuple[Callable[[list[Any]], Any], int]:
    """Return a builder for the leaves from `start` on, and where its leaves end."""
    if not isinstance(spec, Branch):
        return itemgetter(start), start + 1
    kind, keys, stop, parts = spec.kind, spec.keys or (), start, []
    for child in spec.children:
        part, stop = _builder(child, stop)
        parts.append(part)
    children: Callable[[list[Any]], Any] = itemgetter(slice(start, stop))
    if any(spec.children):
        children = lambda leaves: [part(leaves) for part in parts]  # noqa: E731
    if kind is list:
        return children, stop
    if kind is tuple:
        return lambda leaves: tuple(children(leaves)), stop
    if kind is dict:
        return lambda leaves: dict(zip(keys, children(leaves), strict=True)), stop
    shallow = spec._replace(children=(None,) * len(parts))
    return lambda leaves: rebuild(shallow, children(leaves)), stop


@per_class
def _allocator(kind: type) -> Any:
    """Return the nearest `__new__` in C. Python lets no other make an instance."""
    found = (vars(base).get("__new__") for base in kind.__mro__)
    return next(each for each in found if type(each) is BuiltinFunctionType)


def _rebuild(spec: TreeSpec, next_leaf: Callable[[], Any], met: list[Any]) -> Any:
    if not isinstance(spec, Branch):
        return next_leaf() if spec is None else met[spec]
    kind, keys, _, attributes, specs, wrapping = spec
    value: Any
    if wrapping:
        at = len(met)
        met.append(None)  # it is numbered before the wrappers that it holds
        met[at] = value = wrapping.wrap([_rebuild(each, next_leaf, met) for each in specs])
        return value
    if not issubclass(kind, tuple | slice):
        value = _allocator(kind)(kind)
        met.append(value)
    children = [next_leaf() if each is None else _rebuild(each, next_leaf, met) for each in specs]
    items = children[: len(children) - len(attributes)]
    if kind is slice:
        return slice(*items)
    if issubclass(kind, tuple):
        # Tuples written in C, such as torch.Size, have a constructor that takes the items.
        is_python = "__slots__" in vars(kind) or "__dict__" in dir(kind)
        value = tuple.__new__(kind, items) if is_python else kind(items)
    elif issubclass(kind, list):
        list.extend(value, items)
    for key, item in zip(keys or (), items, strict=False):
        (OrderedDict if issubclass(kind, OrderedDict) else dict).__setitem__(value, key, item)
    for name, attribute in zip(attributes, children[len(items) :], strict=True):
        _set_attribute(value, name, attribute)
    return value


def leaf_paths(spec: TreeSpec, path: str) -> Iterator[str]:
    if spec is None:
        yield path
    elif isinstance(spec, Branch):
        count = len(spec.children) - len(spec.attributes)
        steps = [f"[{key!r}]" for key in spec.keys or range(count)]
        steps += (f".{name}" for name in spec.attributes)
        for step, child in zip(steps, spec.children, strict=True):
            yield from leaf_paths(child, path + step)


def kinds_in(spec: TreeSpec) -> Iterator[type]:
    if isinstance(spec, Branch):
        yield spec.kind
        for child in spec.children:
            yield from kinds_in(child)


def repeats_in(spec: TreeSpec) -> Iterator[int]:
    """Yield the mutable containers that are met again, each by its order of first meeting."""
    if isinstance(spec, Branch):
        for child in spec.children:
            yield from repeats_in(child)
    elif spec is not None:
        yield spec


def keys_in(spec: TreeSpec) -> Iterator[Any]:
    """Yield the keys of all its mappings, and of a key that is a tuple, the items."""
    if isinstance(spec, Branch):
        for key in spec.keys or ():
            yield from key if type(key) is tuple else [key]
        for child in spec.children:
            yield from keys_in(child)


def contents(container: Any) -> tuple[Any, dict[str, Any]]:
    """A mutable container's items, in a plain list or dict, and its attributes."""
    items: Any = list.copy(container) if isinstance(container, list) else []
    if isinstance(container, dict):
        items = {key: dict.__getitem__(container, key) for key in _stored_keys(container)}
    return items, {} if type(container) in (list, dict) else dict(_attributes(container))


def set_contents(container: Any, items: Any, attributes: dict[str, Any]) -> None:
    if isinstance(container, list):
        list.__setitem__(container, slice(None), items)
    elif isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)
        for key, item in items.items():
            base.__setitem__(container, key, item)
    if type(container) not in (list, dict):
        old = [name for name in _attributes(container) if name != "__dict__"]
        for name in () if old == list(attributes)[: len(old)] else old:  # to keep their order
            object.__delattr__(container, name)
        for name, attribute in attributes.items():
            _set_attribute(container, name, attribute)


def _set_attribute(value: Any, name: str, attribute: Any) -> None:
    namespace = _stored(value, "__dict__", None)
    if namespace is not None and name not in (*slot_names(type(value)), "__dict__"):
        namespace[name] = attribute
    else:
        object.__setattr__(value, name, attribute)
