"""Describes an executable, and the calls that it serves, to the extension's `Launcher`."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from unigraph.backend import Extent, GpuDevice
from unigraph.backend.memory import ALIGNMENT, Ranges, alignment_of
from unigraph.backend.selection import setting_in_force
from unigraph.capture import session
from unigraph.driver import entry_points
from unigraph.errors import UnigraphError
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.recognition import copy_tests, has_twin_tuples, lookalikes
from unigraph.runner.host.script import Frame
from unigraph.runner.nesting import nesting
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.native.arrays import NotNativeError, describe
from unigraph.runner.replay.native.copies import copying_graphs
from unigraph.runner.replay.outputs import Fresh, Outputs
from unigraph.runner.replay.playback import Substitutes
from unigraph.runner.replay.privacy import sharing_check
from unigraph.runner.signature.call import Call, form_of, is_keyed_by_type
from unigraph.trees import Branch, TreeSpec, is_rebuildable, slot_names

_SEQUENCE, _DICT, _VALUE, _OBJECT, _IN_PLACE, _COPIED, _REPEAT, _TRACED, _RECORD = range(9)
Veto = Callable[[], object] | None
"""Asked at each call. Any answer but None is a miss."""


def build_launcher(
    extension: Any,
    executable: Executable,
    call: Call,
    guards: GuardSet,
    is_trusted: bool,
    veto: Veto,
) -> Any:
    """A launcher for calls like this one, in the present modes; None if it cannot have one."""
    try:
        return _build(extension, executable, call, guards, is_trusted, veto)
    except (NotNativeError, UnigraphError):  # the second: no NVRTC for the copy kernel
        return None


def _build(
    extension: Any,
    executable: Executable,
    call: Call,
    guards: GuardSet,
    is_trusted: bool,
    veto: Veto,
) -> Any:
    program, results = executable.program, executable.outputs
    backend, device, fence = program.backend, program.device, program.fence
    shares_memory = any(len(group) > 1 for _, group in call.groups)
    if not (results and backend.capabilities.thread_streams) or shares_memory:
        raise NotNativeError
    if executable.retained:  # retain_grad() has changed the flags by which arguments are matched
        raise NotNativeError
    if not all(each.buffer.is_dense for each in executable.inputs):
        raise NotNativeError
    positions = [at for at, source in enumerate(results.sources) if isinstance(source, Fresh)]
    outputs = () if executable.borrows else tuple(_outputs(extension, results, positions))
    borrowed = [each.extent for each in results.copies.values()] if executable.borrows else []
    in_place = [each.layout.extent for each in call.in_place.values()]
    # An argument that the function could recognise needs a key of its own.
    in_place += (
        each.storage.extent for each in guards.arrays if id(each.array) in guards.identities
    )
    in_place += guards.addresses.extents
    in_place += executable.caller_arrays.expiring.extents if executable.caller_arrays else ()
    if guards.usage.compares_identity and not guards.identities <= guards.ids.keys():
        raise NotNativeError
    pattern = _pattern(extension, executable, call)
    has_numbers = executable.playback and executable.playback.numbers
    handle = 0 if executable.backward or has_numbers else program.executable_handle
    copying = copying_graphs(executable, handle, [output[2][2] for output in outputs])
    first, last = (next(order(copying.values()), None) for order in (iter, reversed))
    instead = {segment: each.executable.launch_in_context for segment, each in copying.items()}
    return extension.Launcher(
        pattern=pattern,
        leaf_count=len(call.arguments.leaves),
        modes=_modes(executable, guards, veto),
        guards=None if is_trusted else guards.native,
        inputs=_pack(
            (leaf, buffer.address, buffer.nbytes, alignment_of(call.copied[leaf].layout), written)
            for leaf, buffer, written in executable.inputs
        ),
        closed_to_readers=_ranges(executable.written.extents, executable.buffers.extents, in_place),
        closed_to_writers=_ranges(
            executable.outside.extents, executable.buffers.extents, in_place, borrowed
        ),
        stream_getter=partial(backend.stream_handle, device.index),
        fence=fence,
        acquire=partial(_acquire_if_free, executable)
        if executable.backward
        else fence.lock.acquire,
        release=fence.lock.release,
        driver=entry_points.table(device if isinstance(device, GpuDevice) else None),
        executable=first.executable.handle if first else handle,
        last=last.executable.handle if last and not handle else 0,
        gather=first.gather if first else 0,
        scatter=last.scatter if last else 0,
        start=_start(executable, call, guards),
        launch=partial(_launch, executable, instead),
        outputs=tuple(output[:2] for output in outputs),
        results=_pack(output[2] for output in outputs),
        borrowed=tuple(results.arrays[at] for at in positions) if executable.borrows else None,
        finish=_finish(executable, results, positions),
        fail=entry_points.fail,
        keep=executable,
    )


def _modes(executable: Executable, guards: GuardSet, veto: Veto) -> tuple[Any, ...]:
    """What the Python path looks at besides the arguments and the state, and its present value."""
    semantics = executable.program.backend.semantics
    probes: list[Callable[[], object]] = [
        *semantics.mode_probes(executable.uses_libraries, guards.usage.names),
        partial(getattr, nesting, "depth"),
    ]
    if executable.program.device.is_host:
        probes.append(setting_in_force)
    quiet = (
        partial(vars(session).get, "active"),
        *executable.program.hazards,
        *[executable.program.guests_apart] * bool(executable.program.guests),
        *filter(None, [veto]),
    )
    return *((probe, None) for probe in quiet), *((probe, probe()) for probe in probes)


def _pack(rows: Iterable[Sequence[int]]) -> bytes:
    return b"".join(struct.pack(f"{len(row)}Q", *row) for row in rows)


def _ranges(*groups: Iterable[Extent]) -> bytes:
    return _pack(Ranges(extent for group in groups for extent in group).extents)


def _pattern(extension: Any, executable: Executable, call: Call) -> tuple[Any, Any]:
    arguments = call.arguments
    if max(len(arguments.containers), len(arguments.tuples)) >= extension.MOST_CONTAINERS:
        raise NotNativeError
    # A step mostly drops the old gradients unread, and then autograd's flags do not matter.
    unread = set(arguments.gradient_leaves()).difference(each.leaf for each in executable.inputs)
    leaves = (_leaf(extension, call, at, at not in unread) for at in range(len(arguments.leaves)))
    nodes = tuple(_node(spec, leaves) for spec in arguments.spec.children)
    count = len(arguments.args)
    return (_SEQUENCE, tuple, nodes[:count]), (_DICT, tuple(arguments.kwargs), nodes[count:])


def _node(spec: TreeSpec, leaves: Iterator[Any]) -> Any:
    if spec is None:
        return next(leaves)
    if not isinstance(spec, Branch):
        raise NotNativeError
    children = tuple(_node(child, leaves) for child in spec.children)
    if is_rebuildable(spec.kind) and spec.kind.__dictoffset__ and not slot_names(spec.kind):
        return _RECORD, spec.attributes, children, spec.kind
    if spec.attributes:
        raise NotNativeError
    if spec.kind is dict:
        return _DICT, spec.keys, children
    if spec.kind is list or (issubclass(spec.kind, tuple) and "__dict__" not in dir(spec.kind)):
        return _SEQUENCE, spec.kind, children
    raise NotNativeError


def _leaf(extension: Any, call: Call, number: int, is_read: bool) -> Any:
    leaf = call.arguments.leaves[number]
    if number in call.repeats:
        return _REPEAT, call.repeats[number]
    if number in call.traced:
        describe_leaf = type if is_keyed_by_type(leaf) else form_of
        return _TRACED, describe_leaf, describe_leaf(leaf)
    if number in call.objects:
        return _OBJECT, _reference(leaf)
    operand = call.copied.get(number) or call.in_place.get(number)
    if operand is None:
        return _VALUE, leaf
    description = describe(extension, operand.backend, leaf, is_read or number in call.in_place)
    if number in call.in_place:
        return _IN_PLACE, description, None if number in call.pinned else _reference(leaf)
    return _COPIED, description


def _reference(value: object) -> tuple[Any, Any]:
    try:
        return weakref.ref(value), None
    except TypeError:
        return None, value


def _outputs(extension: Any, results: Outputs, positions: list[int]) -> Iterator[Any]:
    """Each output's allocator, the description of what that gives, and the copy into it."""
    imitations = {group[0]: imitation for group, imitation in results.groups if len(group) == 1}
    for position in positions:
        imitation = imitations.get(position)
        if imitation is None:
            raise NotNativeError
        (layout,) = imitation.layouts
        if not layout.is_dense or layout.address % ALIGNMENT:
            raise NotNativeError
        backend = imitation.backend
        allocate = backend.semantics.allocator(imitation.like, layout) or imitation.allocate_one
        allocate = results.in_mode_of(position, allocate)
        description = describe(extension, backend, allocate(), is_argument=False)
        yield allocate, (*description[:3], (), b""), (0, layout.address, layout.nbytes)


def _acquire_if_free(executable: Executable, blocking: bool) -> bool:
    lock = executable.program.fence.lock
    if not lock.acquire(blocking):
        return False
    if is_taken := executable.awaits_backward or executable.is_second_order:
        lock.release()
    return not is_taken


def _start(executable: Executable, call: Call, guards: GuardSet) -> Any:
    """Takes the arguments' parts. Gives the script's frame, or None for a miss."""
    start: Any = executable.playback.script.start if executable.playback else None
    if executable.caller_arrays:
        start = partial(_start_with_leaves, start)
    is_shared = sharing_check(executable, call, guards)
    is_copied = executable.edits_arguments or call.arguments.records()
    known, tests = lookalikes(call, guards), copy_tests(call, guards.usage)
    if any(isinstance(each, tuple) for each in known) or has_twin_tuples(call, guards.usage):
        raise NotNativeError  # `start_unless_shared` does not test tuples' identities
    if not (is_copied or is_shared or known or tests):
        return start
    state = {*guards.ids, *guards.identities} if is_copied else set(map(id, known))
    count = len(call.arguments.leaves)
    containers = slice(count, count + len(call.arguments.containers))

    def start_unless_shared(parts: list[Any]) -> Frame | None:
        if not state.isdisjoint(map(id, parts[containers])) or (is_shared and is_shared(parts)):
            return None
        if tests and not all(is_as_copy(parts[number]) for number, is_as_copy in tests):
            return None
        return start(parts) if start else []

    return start_unless_shared


def _start_with_leaves(start: Any, parts: list[Any]) -> Frame | None:
    frame = start(parts) if start else []
    return None if frame is None else [*frame, parts]


def _launch(executable: Executable, instead: Substitutes, frame: Frame) -> object:
    program = executable.program
    return executable.launch(program.backend.current_stream(program.device.index), frame, instead)


def _finish(executable: Executable, results: Outputs, positions: list[int]) -> Any:
    spec = results.spec
    has_effects = (
        executable.versioned
        or executable.versioned_state
        or executable.has_effects
        or executable.backward
        or results.handed
        or executable.program.events
    )
    if len(positions) == len(results.sources) and not has_effects:
        if spec is None:
            return None
        if isinstance(spec, Branch) and spec.kind is tuple and set(spec.children) <= {None}:
            return tuple
    return lambda leaves, arrays, frame: executable.finish(
        leaves, dict(zip(positions, arrays, strict=True)), frame
    )
