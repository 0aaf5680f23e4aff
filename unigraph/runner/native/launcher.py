"""Describes a plan, and the calls that it serves, to the extension's `Launcher`."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from unigraph.backend import Extent, GpuDevice
from unigraph.backend.memory import ALIGNMENT, Ranges
from unigraph.backend.selection import setting_in_force
from unigraph.backend.turn import turn
from unigraph.capture import session
from unigraph.driver import entry_points
from unigraph.driver.entry_points import CopyingGraph
from unigraph.driver.graph import GpuGraph
from unigraph.errors import UnigraphError
from unigraph.runner.call import Call
from unigraph.runner.native.arrays import NotNativeError, describe
from unigraph.runner.nesting import nesting
from unigraph.runner.plan import Plan
from unigraph.runner.results import Fresh, Results
from unigraph.runner.state import Snapshot
from unigraph.trees import Branch, Form

_SEQUENCE, _DICT, _VALUE, _OBJECT, _IN_PLACE, _COPIED, _REPEAT = range(7)
_MOST_CONTAINERS = 64  # as in launcher.c
_SHORT_GRAPH = 64  # nodes; a longer one hides the launch of its copies
_LARGE_COPY = 2 << 20  # as LARGE in transfers.c


def build_launcher(extension: Any, plan: Plan, call: Call, state: Snapshot, frozen: bool) -> Any:
    """A launcher for calls like this one, in the present modes; None if it cannot have one."""
    try:
        return _build(extension, plan, call, state, frozen)
    except (NotNativeError, UnigraphError):  # the second: no NVRTC for the copy kernel
        return None


def _build(extension: Any, plan: Plan, call: Call, state: Snapshot, frozen: bool) -> Any:
    program, results = plan.program, plan.results
    backend, device, fence = program.backend, program.device, program.fence
    shares_memory = any(len(group) > 1 for _, group in call.groups)
    if not (results and backend.capabilities.thread_streams) or shares_memory:
        raise NotNativeError
    if not all(each.buffer.is_dense for each in plan.inputs):
        raise NotNativeError
    positions = [at for at, source in enumerate(results.sources) if isinstance(source, Fresh)]
    outputs = () if plan.borrows else tuple(_outputs(extension, plan, results, positions))
    borrowed = [each.extent for each in results.copies.values()] if plan.borrows else []
    in_place = [each.layout.extent for each in call.in_place.values()]
    pattern = _pattern(extension, plan, call)
    executable = 0 if plan.backward else program.executable_handle
    copying = _copying_graph(plan, [output[2][2] for output in outputs]) if executable else None
    if copying:
        turn.after_death(plan, copying.close)
    return extension.Launcher(
        pattern=pattern,
        leaf_count=len(call.arguments.leaves),
        modes=_modes(plan, state),
        guards=None if frozen else state.native_guards,
        inputs=_pack(
            (leaf, buffer.address, buffer.nbytes, written) for leaf, buffer, written in plan.inputs
        ),
        closed_to_readers=_ranges(plan.written.extents, plan.buffers.extents, in_place),
        closed_to_writers=_ranges(plan.outside.extents, plan.buffers.extents, in_place, borrowed),
        stream_getter=partial(backend.stream_handle, device.index),
        fence=fence,
        acquire=partial(_acquire_if_free, plan) if plan.backward else fence.lock.acquire,
        release=fence.lock.release,
        driver=entry_points.table(device if isinstance(device, GpuDevice) else None),
        executable=copying.executable.handle if copying else executable,
        gather=copying.gather if copying else 0,
        scatter=copying.scatter if copying else 0,
        launch=partial(_launch, plan),
        outputs=tuple(output[:2] for output in outputs),
        results=_pack(output[2] for output in outputs),
        borrowed=tuple(results.arrays[at] for at in positions) if plan.borrows else None,
        finish=_finish(plan, results, positions),
        fail=entry_points.fail,
        keep=plan,
    )


def _modes(plan: Plan, state: Snapshot) -> tuple[Any, ...]:
    """What the Python path looks at besides the arguments and the state, and its present value."""
    semantics = plan.program.backend.semantics
    probes: list[Callable[[], object]] = [
        *semantics.mode_probes(plan.uses_libraries, state.names),
        partial(getattr, nesting, "depth"),
    ]
    if plan.program.device.is_host:
        probes.append(setting_in_force)
    quiet = (partial(vars(session).get, "active"), *plan.program.hazards)
    return *((probe, None) for probe in quiet), *((probe, probe()) for probe in probes)


def _copying_graph(plan: Plan, output_sizes: list[int]) -> CopyingGraph | None:
    program = plan.program
    device, graph = program.device, program.segments[0].graph
    ins = [each.buffer.nbytes for each in plan.inputs]
    outs = output_sizes + [each.buffer.nbytes for each in plan.inputs if each.may_be_written]
    if not (
        isinstance(device, GpuDevice)
        and isinstance(graph, GpuGraph)
        and len(graph) <= _SHORT_GRAPH
        and max(len(ins), len(outs)) <= entry_points.MOST_TRANSFERS
        and 0 < max(ins + outs, default=0) < _LARGE_COPY
    ):
        return None
    try:
        return CopyingGraph(device, graph, len(ins), len(outs))
    except UnigraphError:  # some kinds of node cannot be cloned
        return None


def _pack(rows: Iterable[Sequence[int]]) -> bytes:
    return b"".join(struct.pack(f"{len(row)}Q", *row) for row in rows)


def _ranges(*groups: Iterable[Extent]) -> bytes:
    return _pack(Ranges(extent for group in groups for extent in group).extents)


def _pattern(extension: Any, plan: Plan, call: Call) -> tuple[Any, Any]:
    arguments = call.arguments
    if len(arguments.containers) >= _MOST_CONTAINERS:
        raise NotNativeError
    # A step mostly drops the old gradients unread, and then their lazy flags do not matter.
    unread = set(arguments.gradient_leaves()).difference(each.leaf for each in plan.inputs)
    leaves = (_leaf(extension, call, at, at not in unread) for at in range(len(arguments.leaves)))
    nodes = tuple(_node(form, leaves) for form in arguments.form.children)
    count = len(arguments.args)
    return (_SEQUENCE, tuple, nodes[:count]), (_DICT, tuple(arguments.kwargs), nodes[count:])


def _node(form: Form, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    if not isinstance(form, Branch) or form.attributes:
        raise NotNativeError
    children = tuple(_node(child, leaves) for child in form.children)
    if form.kind is dict:
        return _DICT, form.keys, children
    if form.kind is list or (issubclass(form.kind, tuple) and "__dict__" not in dir(form.kind)):
        return _SEQUENCE, form.kind, children
    raise NotNativeError


def _leaf(extension: Any, call: Call, number: int, is_read: bool) -> Any:
    leaf = call.arguments.leaves[number]
    if number in call.repeats:
        return _REPEAT, call.repeats[number]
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


def _outputs(extension: Any, plan: Plan, results: Results, positions: list[int]) -> Iterator[Any]:
    """Each output's allocator, the description of what that gives, and the copy into it."""
    backend = plan.program.backend
    imitations = {group[0]: imitation for group, imitation in results.groups if len(group) == 1}
    for position in positions:
        imitation = imitations.get(position)
        if imitation is None:
            raise NotNativeError
        (layout,) = imitation.layouts
        if not layout.is_dense or layout.address % ALIGNMENT:
            raise NotNativeError
        allocate = backend.semantics.allocator(imitation.like, layout) or imitation.allocate_one
        description = describe(extension, backend, allocate(), is_argument=False)
        yield allocate, (*description[:3], ()), (0, layout.address, layout.nbytes)


def _acquire_if_free(plan: Plan, blocking: bool) -> bool:
    lock = plan.program.fence.lock
    if not lock.acquire(blocking):
        return False
    if is_taken := plan.awaits_backward:
        lock.release()
    return not is_taken


def _launch(plan: Plan) -> object:
    return plan.launch(plan.program.backend.current_stream(plan.program.device.index))


def _finish(plan: Plan, results: Results, positions: list[int]) -> Any:
    form = results.form
    has_effects = plan.versioned or plan.versioned_state or plan.slots or plan.backward
    if len(positions) == len(results.sources) and not has_effects:
        if form is None:
            return None
        if isinstance(form, Branch) and form.kind is tuple and set(form.children) <= {None}:
            return tuple
    return lambda leaves, arrays: plan.finish(leaves, dict(zip(positions, arrays, strict=True)))
