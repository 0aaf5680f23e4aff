"""Finds the arguments that a function could tell from a capture's copies, which are used in place.

`mode is TRAIN` is false for a copy of `TRAIN`. So if the user's code has an `is`, and `TRAIN` is in
its state, a call with that very object is keyed by its identity, and its capture gets the object
itself. Any other `mode` is still keyed by its contents. Addresses, offsets and bases go likewise.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.signature.arguments import CARRIED, Arguments
from unigraph.runner.signature.call import Call
from unigraph.values import is_plain_type, same


def with_arrays_in_place(call: Call, guards: GuardSet) -> Call | None:
    """Return the call with the arrays in place that its code could recognise, if there are any."""
    questions = guards.usage.questions
    if guards.identities and (known := call.among(guards.identities)):
        return call.with_identical(known)
    if questions and (views := unlike_their_copies(call, questions)):
        return call.with_identical(_with_groups(call, views))
    if guards.addresses.extents:
        extents = ((number, each.layout.extent) for number, each in call.copied.items())
        if known := [number for number, extent in extents if guards.addresses.overlaps(extent)]:
            return call.with_pinned(_with_groups(call, known))
    return None


def _with_groups(call: Call, numbers: list[int]) -> list[int]:
    """Add the arguments that share memory with these."""
    return [number for _, group in call.groups if set(group) & set(numbers) for number in group]


def copy_tests(call: Call, questions: Collection[str]) -> list[tuple[int, Callable[[Any], bool]]]:
    """Return pairs of a leaf's number and a test of whether a copy would answer as it does."""
    gradients = set(call.arguments.gradient_leaves())
    return [
        (number, question.is_as_copy)
        for number, (_, backend, _) in call.copied.items()
        for name, question in backend.semantics.array_questions.items()
        if name in questions and number not in gradients
    ]


def unlike_their_copies(call: Call, questions: Collection[str]) -> list[int]:
    leaves = call.arguments.leaves
    return [number for number, test in copy_tests(call, questions) if not test(leaves[number])]


def known_containers(arguments: Arguments, guards: GuardSet) -> set[int]:
    """Return the ids of the containers among the arguments that the code could recognise."""
    return {
        id(each)
        for each in (*arguments.containers, *arguments.tuples)
        if id(each) in guards.ids or id(each) in guards.identities
        if _goes_by_identity(type(each), guards)
    }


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
    known = (each for each in guards.ids.values() if type(each) in kinds) if kinds else ()
    return [each for each in known if any(_may_fit(each, e, bool(call.traced)) for e in given)]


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
