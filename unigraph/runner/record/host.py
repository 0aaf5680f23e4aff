"""Turns the reads, uploads and changing values of a capture into steps and a script."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from unigraph.backend import Extent, Layout
from unigraph.backend.arena import Allocation
from unigraph.backend.operand import Operand
from unigraph.capture.ops import Kind
from unigraph.capture.outcome import Outcome
from unigraph.capture.session import Capture
from unigraph.driver.mailbox import Mailbox
from unigraph.location import calling_line, model_line, with_inner_line
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.slot import Slot
from unigraph.runner.host.script import Site
from unigraph.runner.host.steps import HostStep, arrays_of, outline, post
from unigraph.runner.host.tracers import ListCopy, ListTracer, is_tracer
from unigraph.runner.host.tracing import Tracing, examples_in, identity
from unigraph.runner.policy.thresholds import MOST_READS
from unigraph.runner.record import failures, number_ranges
from unigraph.runner.record.findings import Findings
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.record.reads import arrays_in, digest, site_of
from unigraph.runner.record.rewriting.feeds import Feeds, numbers_in

_MOST_STEPS = 1024
_MOST_SPECIALIZED_BYTES = 4096


class Progress(NamedTuple):
    """What a capture has done by the end of a step."""

    ops: int
    steps: int
    is_seen: bool
    """Whether only the framework's own operators have run."""
    has_unknown_memory: bool
    uses_collectives: bool


class HostCapture:
    """The `Host` of a capture. A plain one is never replayed: it makes no steps and no tracers."""

    def __init__(
        self, capture: Capture, observer: CallObserver, findings: Findings, is_plain: bool
    ) -> None:
        self._capture, self._observer = capture, observer
        self._backend, self._seen, self._is_plain = capture.backend, findings.host, is_plain
        self._semantics = capture.backend.semantics
        self._modes = self._semantics.operator_modes()
        self._outcomes = {site: iter(each) for site, each in findings.host.outcomes.items()}
        self._constants: dict[bytes, Allocation] = {}
        self._is_fed = self.has_eager_calls = self.draws = False
        # A rehearsal has reads that no warm-up sees.
        is_wanted = findings.host.reads_numbers or capture.device.is_host
        self.traces_reads = is_wanted and findings.host.may_be_traced
        self._may_resume = bool(findings.breaks)  # which takes a plain call that allocates the same
        self.has_tape = findings.is_differentiable
        self.progress: list[Progress] = []
        """By stage, from 1."""
        self.unwritten: list[tuple[Any, int]] = []
        """Arrays, and the number of the first op that must not write to each."""
        self.unchecked: list[HostStep] = []
        """The steps that may raise after an eager call, where no check could undo the replay."""
        self.unmonitored: Callable[[], AbstractContextManager[object]] = nullcontext
        self.untraceable: Collection[int] = ()
        self.before_read: Callable[[], None] = lambda: None
        """A callback ahead of each device read. If it ends the capture, the read is real."""
        self.tracing = Tracing(capture.backend, self.feed, self.refuse)
        self.tracing.add_members(self._semantics.tracer_members(self))
        observer.host = self

    def close(self) -> None:
        self._observer.host, self.unmonitored = None, nullcontext
        del self.before_read
        self.tracing.close()
        self.unwritten.clear()
        self.unchecked.clear()

    def refuse(self, cause: str, remedy: str, leaves: Collection[int] = ()) -> NoReturn:
        self.untraceable = self.untraceable or leaves
        self._fail(Fallback(Code.HOST, cause, remedy, with_inner_line(calling_line())))

    def _fail(self, fallback: Fallback) -> NoReturn:
        self._observer.fallback = self._observer.fallback or fallback
        raise self._capture.fail(fallback.reason, fallback.remedy)

    # Reads

    def read(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        writes: Sequence[Any] = (),
    ) -> Any:
        if not self._is_recording_read():
            return function(*args, **kwargs)
        result, step = self._read(name, function, args, kwargs, writes, None)
        is_copy = self._semantics.is_host_array(result)
        if step and step.register is not None:
            if step.buffers:
                self.tracing.expect(step.register, identity, outline(step.buffers.values()))
            elif is_copy and result.nbytes > _MOST_SPECIALIZED_BYTES:
                self.refuse("it works on an array's copy on the host", "Do that on the device")
            else:
                if self.traces_reads:
                    self.tracing.before_specializing()
                contents = partial(_contents, self._semantics.host_view)
                self.tracing.expect(step.register, contents if is_copy else identity, result)
        elif step and self._may_refuse(function, args, kwargs):
            self._note_refusing(step)
        with self._semantics.unwatched():
            return self._semantics.compact(result) if is_copy else result

    def read_traced(
        self, name: str, function: Callable[[Any], Any], array: Any, default: Any = None
    ) -> Any:
        if not self._is_recording_read():
            return function(array)
        result, step = self._read(name, function, (array,), {}, (), default)
        if step and step.register is not None:
            return self.tracing.stand_in(step.register, result)
        return result

    def _is_recording_read(self) -> bool:
        if self._observer.capturing:
            self.before_read()
        return self._observer.capturing

    def saw_other_size(self, name: str, array: Any) -> bool:
        site = site_of(self._backend, name, [array])
        return site not in self._outcomes and any(each[:2] == site[:2] for each in self._outcomes)

    def _read(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        writes: Sequence[Any],
        default: Any,
    ) -> tuple[Any, HostStep | None]:
        capture, backend = self._capture, self._backend
        capture.refuse_in_body(
            f"{name} reads the device", "There, branch with ug.cond, and write x[i] as x[i[None]]"
        )
        arrays = arrays_in(backend, args, kwargs)
        try:
            site = site_of(backend, name, arrays)
        except (TypeError, RuntimeError):
            self.refuse(f"{name} reads an array with no plain layout", "Make it dense")
        outcome, step = self._outcome_at(site, default), None
        self._observer.note_step(name, arrays)
        if not self._is_plain:
            if len(self.tracing.script.reads) >= MOST_READS:
                cause = f"it reads the device over {MOST_READS} times in a call"
                self.refuse(cause, "Graph the body of the loop that does so")
            mailbox = self._post(arrays[0]) if self._semantics.reads_item(function) else None
            with self._between_segments(name):
                step = self._add_step(name, function, args, kwargs, arrays, writes)
            step.example, step.mailbox = (site, outcome), mailbox
        older = len(capture.memory_tracker.allocations)
        with self._observer.uncounted():
            result, buffers = outcome.imitate(capture, arrays)
        if buffers and capture.device.is_host:
            # Inside an operator they come from the heap. A replay or a resumed call writes there.
            made = arrays_in(backend, result)
            capture.program.retained += (backend.storage(each).owner for each in made)
        if self._observer.outline:
            self._observer.outline.add_blocks(capture.memory_tracker.allocations[older:])
        if step:
            step.set_buffers(dict(sorted(buffers.items())))
            step.register = None if writes else self.tracing.result_of_step(site)
        return result, step

    def _post(self, array: Any) -> Mailbox | None:
        with self.unmonitored(), self._observer.unchecked():
            return post(self._capture, Operand.of(array))

    def _outcome_at(self, site: Site, default: Any) -> Outcome:
        if outcome := next(self._outcomes.get(site, iter(())), None):
            return outcome
        if default is None:
            self._fail(failures.needs_warm_up(f"{site.name} reads the device"))
        return Outcome(self._backend, default, ())

    # Changing values

    def argument(self, leaf: int, value: Any, is_sealed: bool = False) -> Any:
        if self._is_plain:
            return value
        return (self.tracing.sealed if is_sealed else self.tracing.argument)(leaf, value)

    def reload(self, value: Any) -> tuple[int, Any]:
        """A register for what the latest step leaves in a slot, and the stand-in for that."""
        register = self.tracing.result_of_step()
        return register, value if self._is_plain else self.tracing.stand_in(register, value)

    def result(self, register: int, value: Any) -> Any:
        """Return the stand-in for what a host call gives."""
        return value if self._is_plain else self.tracing.stand_in(register, value, with_text=True)

    def growing_list(self, slot: Slot) -> tuple[Any, Callable[[], list[Any]]]:
        """Its stand-in, and a way to get what has been added to that."""
        if self._is_plain:
            copy, length = ListCopy(self.tracing, slot.get()), len(slot.get())
            return copy, lambda: copy[length:]
        cause = f"each call changes state: {slot.path} grows, and is also read"
        tracer = ListTracer(
            self.tracing, slot.get(), partial(self.refuse, cause, "Read it outside the function")
        )
        self.tracing.count(tracer)
        return tracer, tracer.appended.copy

    def is_traced(self, value: object) -> bool:
        return is_tracer(value)

    def specialized(self, value: Any) -> Any:
        return self.tracing.specialized(value)

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        return self.tracing.compute(function, *operands)

    def feed(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_extra: bool = False,
        may_fuse: bool = False,
        may_raise: bool | None = None,
    ) -> Any:
        """The operator is captured with the values at hand, for its result, and then left out."""
        if not self.tracing.is_open:
            return function(*examples_in(args), **examples_in(kwargs))
        if self._observer.is_in_body:  # which no step can interrupt
            return function(*self.specialized(args), **self.specialized(kwargs))
        if may_fuse and (feeds := self._feeds_for(args, kwargs)):
            return feeds.call(self.tracing, function, args, kwargs)
        capture, backend, program = self._capture, self._backend, self._capture.program
        numbers = number_ranges.numbers_among(args, kwargs)
        checked = (e for e in numbers if self.tracing.is_early(e) or not self.has_eager_calls)
        number_ranges.check_magnitudes(self.tracing, checked)
        plain_args, plain_kwargs = examples_in((args, kwargs))
        arrays = arrays_in(backend, plain_args, plain_kwargs)
        with self._between_segments(name):
            step = self._add_step(name, function, args, kwargs, arrays, ())
        if is_extra and self._may_resume:
            self.refuse("it scales by a changing number, and calls an eager function", "")
        self._observer.is_blind |= not backend.capabilities.watches_operators
        first_op, self._is_fed, listed = len(program.ops), True, self._observer.outline
        self._observer.outline = None if is_extra else listed
        try:
            result = function(*plain_args, **plain_kwargs)
        finally:
            self._is_fed, self._observer.outline = False, listed
        given = set(map(id, arrays))
        made = {at: each for at, each in enumerate(arrays_of(result)) if id(each) not in given}
        made = {at: each for at, each in made.items() if backend.owns(each)}
        with self._between_segments(name), self._semantics.unwatched():
            capture.leave_out_last_segment(first_op)
            if not (
                made and made.get(0) is result and step.write_into(self._semantics.unowned(result))
            ):
                step.set_buffers({at: backend.layout(each) for at, each in made.items()})
        self.progress[-1] = self.progress_so_far()
        dtypes = [backend.layout(e).dtype for e in (*arrays, *arrays_in(backend, result))]
        if may_raise is not None:
            if may_raise:
                self._note_refusing(step)
        elif self.has_eager_calls:  # nothing could be undone by then, so check before the launch
            early = list(filter(self.tracing.is_early, numbers))
            number_ranges.check_narrow_ranges(self.tracing, early, dtypes)
            if len(early) < len(numbers) and self._may_refuse(function, plain_args, plain_kwargs):
                self._note_refusing(step)
        elif number_ranges.has_float8(dtypes) or not all("float" in each for each in dtypes):
            self._note_refusing(step)
        return result

    def _may_refuse(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        with self._semantics.unwatched():
            return self._semantics.may_refuse(function, args, kwargs)

    def _note_refusing(self, step: HostStep) -> None:
        """Have a replay undone if the latest step raises, or else finished eagerly."""
        if self.has_eager_calls:
            self.unchecked.append(step)
        else:
            self.tracing.expect(self.tracing.result_of_step(), identity, None)

    def _feeds_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Feeds | None:
        """If a fused kernel is to take this call's numbers."""
        fuser, tracing, numbers = self._observer.fusion, self.tracing, numbers_in(args, kwargs)
        if not (fuser and numbers and all(map(tracing.owns, numbers))):
            return None
        may_check = not self.has_eager_calls or all(map(tracing.is_early, numbers))
        return fuser.feeds if may_check and fuser.feeds.takes_next() else None

    def require_unwritten(self, array: Any) -> None:
        block = self._backend.storage(array).extent
        if block.stop > block.start and block not in self._capture.memory_tracker.allocations:
            self.refuse("NumPy is to share an argument or state", "Give it a copy")
        self.unwritten.append((array, len(self._capture.program.ops)))

    def note_scalars(self, scalars: Callable[[], object]) -> None:
        if self._observer.outline:
            self._observer.outline.add(scalars())

    # Uploads

    def upload(self, source: np.ndarray[Any, Any], destination: Any) -> None:
        """Each replay copies the bytes afresh, since the call may write to its array."""
        if self._is_plain or self._is_fed or not source.nbytes:
            return
        # A warm-up may not have run a body.
        if digest(source) not in self._seen.uploads and not self._observer.is_in_body:
            reason, remedy = "it uploads other values at each call", "Pass those as an argument"
            self._fail(Fallback(Code.HOST, reason, remedy, may_pass=True))
        device, data = self._capture.device, source.tobytes()
        if data not in self._constants:
            self._constants[data] = Allocation(device, len(data))
            self._capture.program.retained.append(self._constants[data])
        start = self._constants[data].address
        constant = Layout.of_bytes(Extent(start, start + len(data)), device.index)
        target = constant._replace(address=Operand.of(destination).layout.address)
        device.copy(target, constant, self._backend.stream_handle(device.index))

    def upload_constants(self) -> None:
        """Once the capture has ended."""
        device = self._capture.device
        for data, memory in self._constants.items():
            stream = self._backend.stream_handle(device.index)
            device.upload(memory.address, np.frombuffer(data, np.uint8), stream)

    # Steps

    @contextmanager
    def _between_segments(self, name: str) -> Iterator[None]:
        if len(self.progress) >= _MOST_STEPS:
            cause = f"over {_MOST_STEPS} of its operators need the host"
            self.refuse(cause, "Pass changing numbers as device arrays")
        observer = self._observer
        observer.capturing = False  # what a framework does as it begins is no part of the call
        try:
            with (
                self.unmonitored(),
                observer.unchecked(),
                self._capture.between_segments(name, runs=False),
            ):
                yield
        finally:
            observer.capturing = True

    def _add_step(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arrays: Sequence[Any],
        writes: Sequence[Any],
    ) -> HostStep:
        capture, backend, semantics = self._capture, self._backend, self._semantics
        program, operands = capture.program, list(map(Operand.of, arrays))
        for extent, owner in (each.storage for each in operands):
            if extent in program.kept or not capture.memory_tracker.allocated(extent.start):
                program.keep(extent, owner)
        where, written = model_line(), list(map(Operand.of, writes))
        capture.memory_tracker.add_call(Kind.HOST_CALL, name, where, operands, written)
        with semantics.unwatched():
            aliases = {id(each): semantics.unowned(each) for each in arrays}
        modes = semantics.operator_modes()
        modes = None if modes == self._modes else modes
        step = HostStep(backend, name, where, modes, function, *_swap((args, kwargs), aliases))
        step.allocations = len(capture.memory_tracker.allocations)
        step.operators = self._observer.operators
        program.steps.append(step)
        self.begin_stage()
        return step

    def begin_stage(self) -> None:
        """After each step between two segments."""
        self.tracing.begin_stage()
        self.progress.append(self.progress_so_far())

    def progress_so_far(self) -> Progress:
        capture, observer = self._capture, self._observer
        program = capture.program
        return Progress(
            len(program.ops),
            len(program.steps),
            not (program.has_untraced_nodes() or observer.has_untrusted or observer.is_blind),
            capture.uses_raw_pointers,
            observer.uses_collectives,
        )


def _swap(value: Any, aliases: dict[int, Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_swap(each, aliases) for each in value])
    if type(value) is dict:
        return {key: _swap(each, aliases) for key, each in value.items()}
    return aliases.get(id(value), value)


def _contents(view: Callable[[Any], Any], array: Any) -> bytes:
    return bytes(view(array).tobytes())
