"""What a graph treats as the call's alone, and so must not be reachable in any other way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unigraph.backend import Layout
from unigraph.backend.memory import Ranges
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.guard import namespace_of
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.replay.executable import Executable
from unigraph.runner.signature.call import Call


def sharing_check(
    executable: Executable, call: Call, guards: GuardSet
) -> Callable[[list[Any]], bool] | None:
    """Takes the parts of a call's arguments. None if there is nothing to check.

    It tells whether a growing list, the holder of a carried value, or a host array that the
    function could recognise or that the graph writes, is also state or another argument. The
    same goes for a sealed object.
    """
    lists = [each for each in executable.carried.slots if each.grows]
    arrays, sealed = call.host_arrays(), call.sealed()
    holders = {id(each.holder) for each in executable.carried.slots}
    has_containers = len(call.arguments.containers) > 2  # those of the carried values
    if not (lists or arrays or sealed or (holders and has_containers)):
        return None
    state = guards.ids
    known = sealed + (arrays if guards.usage.compares_identity else [])
    written = executable.written if executable.program.device.is_host else Ranges()
    count = len(call.arguments.leaves)

    def is_shared(parts: list[Any]) -> bool:
        held = {id(value) for each in lists if type(value := each.get()) is list}
        if any(each in state for each in held) or not held.isdisjoint(map(id, parts[count:])):
            return True
        if any(id(each) in holders or id(namespace_of(each)) in holders for each in parts[count:]):
            return True
        given = {id(parts[number]) for number in known}
        if len(given) < len(known) or any(e in state or e in guards.identities for e in given):
            return True
        return bool(written.extents) and any(written.overlaps(_extent(parts[n])) for n in arrays)

    return is_shared


def sharing_fallback(executable: Executable, call: Call, guards: GuardSet) -> Fallback | None:
    """Return a fallback for a call that fails its `sharing_check`, or whose argument expires."""
    if (arrays := executable.caller_arrays) is not None and arrays.expiring.extents:
        extents = (call.copied[each.leaf].layout.extent for each in executable.inputs)
        if any(map(arrays.expiring.overlaps, extents)):
            reason = "an argument is a borrowed result, which would expire before its eager break"
            return Fallback(Code.BREAK, reason, "Pass a copy, or give it a pool of its own")
    if (is_shared := sharing_check(executable, call, guards)) and is_shared(call.arguments.parts):
        reason = "state that it changes, or a host array, is also reached in another way"
        return Fallback(Code.STATE, reason, "Give it a copy")
    return None


def _extent(array: Any) -> Any:
    """Of a NumPy array, which in a rehearsal may share its memory with the device's."""
    return Layout(array.ctypes.data, array.shape, array.strides, array.dtype.name, 0).extent
