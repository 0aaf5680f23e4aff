"""Finds the arguments that a function could tell from a capture's copies, which are used in place.

`mode is TRAIN` is false for a copy of `TRAIN`. So if the code has an `is`, and `TRAIN` is in
its state, a call with that very object is keyed by its identity, and its capture gets the object
itself. Any other `mode` is still keyed by its contents. Addresses, offsets and bases go likewise.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from unigraph.backend import Backend
from unigraph.backend.memory import ALIGNMENT
from unigraph.runner.guards.guard_set import GuardSet, Usage
from unigraph.runner.signature.arguments import CARRIED, GRADIENTS, Arguments
from unigraph.runner.signature.call import Call
from unigraph.values import is_number, is_plain_type, same, token

Test = tuple[int, Callable[[Any], bool]]
"""A leaf's number, and a test of whether a copy would answer as that array does."""
_BLOCK_ALIGNMENT = {False: 256, True: 64}  # what allocators give at least, by whether on the host


def with_arrays_in_place(call: Call, guards: GuardSet) -> Call | None:
    """Return the call with the arrays in place that its code could recognise, if there are any."""
    usage = guards.usage
    questions, given = usage.questions, _given(call)
    if usage.computes_with_ids and given:
        return call.with_identical(given)
    if guards.identities and (known := call.among(guards.identities)):
        return call.with_identical(known)
    if questions and (views := unlike_their_copies(call, questions)):
        return call.with_identical(_with_groups(call, views))
    if guards.addresses.extents:
        extents = ((number, each.layout.extent) for number, each in call.copied.items())
        if known := [number for number, extent in extents if guards.addresses.overlaps(extent)]:
            return call.with_pinned(_with_groups(call, known))
    tests = _address_tests(call, usage.address_moduli)
    if known := [number for number, test in tests if not test(call.arguments.leaves[number])]:
        return call.with_pinned(_with_groups(call, known))
    return None


def _given(call: Call) -> list[int]:
    """Return the copied arrays that the caller has passed."""
    return [number for number in call.copied if call.arguments.owners[number] not in CARRIED]


def _address_tests(call: Call, moduli: Collection[int]) -> list[Test]:
    """Return tests of whether a copy's address leaves the same remainders as the array's."""
    if all(0 < each <= ALIGNMENT for each in moduli):  # those are in the key
        return []
    modulus = 0 if 0 in moduli else max(moduli)
    tests: list[Test] = []
    for number in _given(call):
        _, backend, layout = call.copied[number]
        is_kept = 0 < modulus <= _BLOCK_ALIGNMENT[backend.device(layout.device).is_host]
        tests.append((number, partial(_starts_a_block, backend, modulus if is_kept else 0)))
    return tests


def _starts_a_block(backend: Backend, modulus: int, array: Any) -> bool:
    """Return whether an array lies where its copy will, just past a multiple of the modulus."""
    return bool(modulus) and backend.layout(array).extent.start % modulus < ALIGNMENT


def _with_groups(call: Call, numbers: list[int]) -> list[int]:
    """Add the arguments that share memory with these."""
    return [number for _, group in call.groups if set(group) & set(numbers) for number in group]


def copy_tests(call: Call, usage: Usage) -> list[Test]:
    """Return all that another call's arrays have to pass, to be copied as this call's are."""
    return _question_tests(call, usage.questions) + _address_tests(call, usage.address_moduli)


def _question_tests(call: Call, questions: Collection[str]) -> list[Test]:
    owners = call.arguments.owners
    return [
        (number, question.is_as_copy)
        for number, (_, backend, _) in call.copied.items()
        for name, question in backend.semantics.array_questions.items()
        if name in questions and owners[number] != GRADIENTS
    ]


def unlike_their_copies(call: Call, questions: Collection[str]) -> list[int]:
    leaves = call.arguments.leaves
    return [number for number, test in _question_tests(call, questions) if not test(leaves[number])]


def known_containers(arguments: Arguments, guards: GuardSet) -> set[int]:
    """Return the ids of the containers among the arguments that the code could recognise."""
    given = (*arguments.containers, *arguments.tuples)
    known = {
        id(each)
        for each in given
        if id(each) in guards.ids or id(each) in guards.identities
        if _goes_by_identity(type(each), guards)
    }
    known.update(_known_wrappers(arguments, guards) if arguments.wrappers else ())
    if guards.usage.computes_with_ids:
        known.update(map(id, arguments.passed()))
    elif compares_tuples(guards.usage) and len(arguments.tuples) > 1:
        # a capture would get a copy for each place
        counts = Counter(id(each) for each in arguments.passed() if isinstance(each, tuple))
        known.update(key for key, count in counts.items() if count > 1)
    return known


def _known_wrappers(arguments: Arguments, guards: GuardSet) -> Iterator[int]:
    """Yield the ids of wrappers that are also state, or whose metadata the code could recognise."""
    metadata = [wrapping.objects for wrapping, _ in arguments.unwrapped]
    counts = Counter(chain(*metadata, map(id, arguments.parts)))
    for wrapper, objects in zip(arguments.wrappers, metadata, strict=True):
        is_shared = any(counts[key] > 1 or key in guards.ids for key in objects)
        is_state = id(wrapper) in guards.ids or id(wrapper) in guards.identities
        if is_state or (is_shared and guards.usage.compares_identity):
            yield id(wrapper)


def compares_tuples(usage: Usage) -> bool:
    """Return whether the code may compare two tuples by identity."""
    return usage.compares_identity and usage.compares_variables


def has_twin_tuples(call: Call, usage: Usage) -> bool:
    """Return whether a call that fits this signature could pass one tuple twice, and tell."""
    if not (compares_tuples(usage) and len(call.arguments.tuples) > 1):
        return False
    tuples = [each for each in call.arguments.passed() if isinstance(each, tuple)]
    forms = [_form_of(each, bool(call.traced)) for each in tuples]
    return len(set(forms)) < len(forms)


def _form_of(value: Any, has_traced: bool) -> Hashable:
    """Return what a signature fixes of a value. It shows whether two arrays or lists are one."""
    kind: type = type(value)
    if issubclass(kind, tuple):
        return kind, *(_form_of(each, has_traced) for each in value)
    if not is_plain_type(kind):
        return id(value)
    return kind if has_traced and is_number(value) else token(value)


def _goes_by_identity(kind: Any, guards: GuardSet) -> bool:
    """Return whether the code may compare such objects by identity, as with `is` or `id`.

    So do `in` and dicts, for a class with no equality of its own.
    """
    return guards.usage.compares_identity or kind.__eq__ is object.__eq__


def lookalikes(call: Call, guards: GuardSet) -> list[Any]:
    """Return the containers that the code could recognise, and that fit this call's signature."""
    arguments = call.arguments
    carried = {id(arguments.kwargs.get(name)) for name in CARRIED}
    given = [each for each in (*arguments.containers, *arguments.tuples) if id(each) not in carried]
    kinds = {kind for kind in map(type, given) if _goes_by_identity(kind, guards)}
    known = (
        (each for each in map(_referent, guards.ids.values()) if type(each) in kinds)
        if kinds
        else ()
    )
    return [each for each in known if any(_may_fit(each, e, bool(call.traced)) for e in given)]


def _referent(value: Any) -> Any:
    """Return what a weak reference stands for, as among a `WeakSet`'s keys; or else the value."""
    return weakref.ref.__call__(value) if issubclass(type(value), weakref.ref) else value


def _may_fit(known: Any, given: Any, has_traced: bool) -> bool:
    if type(known) is not type(given):
        return False
    if isinstance(given, list | dict | tuple) and len(known) != len(given):
        return False
    pairs = zip(known, given, strict=True) if isinstance(given, tuple) else ()
    return all(
        type(one) is type(other)
        and (has_traced or not is_plain_type(type(one)) or same(one, other))
        for one, other in pairs
    )
