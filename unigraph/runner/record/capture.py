"""Captures one call. If that fails, everything is as it was before the call."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from unigraph.backend import Backend, Extent
from unigraph.backend.capture_lock import capture_lock
from unigraph.backend.memory import Ranges
from unigraph.capture import Pool
from unigraph.capture.failure import involves_default_stream, is_from_device
from unigraph.capture.pool import saved_tensor_pool_of
from unigraph.capture.session import Capture
from unigraph.driver.strays import Detector, Stray
from unigraph.errors import CaptureError, UnigraphError
from unigraph.fusion.dataflow import Dataflow
from unigraph.location import raised_by_user
from unigraph.runner.autograd.holders import Holdings
from unigraph.runner.fallback import Code, Fallback, Refusal, refusal
from unigraph.runner.guards.guard import Change, ValueGuard
from unigraph.runner.guards.guard_set import GuardSet, Usage, first_change
from unigraph.runner.guards.substitution import in_users_globals
from unigraph.runner.guards.watch import Watch
from unigraph.runner.host.tracing import Tracing
from unigraph.runner.nesting import watched
from unigraph.runner.record import checks, failures, strays, uploads
from unigraph.runner.record.bodies import BodyChecks
from unigraph.runner.record.eager_calls import BreakRecorder
from unigraph.runner.record.host import HostCapture
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.record.outline import Outline
from unigraph.runner.record.rewriting.rewriting import Rewriting
from unigraph.runner.record.scripts import playback_of
from unigraph.runner.record.static_inputs import StaticInputs
from unigraph.runner.record.subject import Subject, survey
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.outputs import Outputs
from unigraph.runner.replay.rollback import add_rollback
from unigraph.runner.trace.trace import Trace


class Captured(NamedTuple):
    executable: Executable
    guards: GuardSet
    trace: Trace
    tracing: Tracing
    outline: list[object]
    holdings: Holdings | None


class Recorder:
    """One attempt. `trace` is that of an earlier call, if there was one, or a pass's rewriting."""

    def __init__(
        self, subject: Subject, pool: Pool, trace: Trace | None, seed: Usage, is_plain: bool = False
    ) -> None:
        self._subject, self._pool, self._is_plain = subject, pool, is_plain
        self._has_trace, self._trace = trace is not None, trace or Trace()
        self._walk = subject.walk(seed)
        self.guards = self._walk.guards
        """They grow with any code that the capture is the first to run."""
        self.has_tracers = False
        self.was_asked = False
        """Whether any code asked if a capture is running."""
        self.untraceable: Collection[int] = ()
        """The arguments to blame for a failure."""
        self._outline: list[object] = []
        self._holdings: Holdings | None = None
        self._before_exception: Executable | None = None
        self._detector: Detector | None = None
        self._rewriting: Rewriting | None = None

    def run(self) -> Captured | Fallback:
        """After a fallback, the call has yet to be made.

        The user's own exception passes through, after the work before it was launched.
        """
        try:
            return self._attempt()
        except Refusal as refused:
            failures.release_frames(refused)
            fallback = refused.fallback
            # A library may have swallowed an error, as cuDNN's search for an algorithm does.
            self._subject.place.backend.semantics.forget_errors()
        except BaseException:
            if self._before_exception:
                self._before_exception.replay(self._subject.call)
            else:
                self._restore()
            raise
        finally:
            self._walk.finish()
        if lost := self._restore():
            raise CaptureError(
                f"A capture was discarded, and its effect cannot be undone: {lost}. "
                "Let that happen before the first capture, with a larger warmup=."
            )
        return fallback

    def outline(self) -> list[object]:
        """For a plain capture, which is discarded. Empty if it fails."""
        self.run()
        return self._outline

    def dataflow(self) -> Dataflow | None:
        """For a dry capture, which is discarded too."""
        self.run()
        return self._rewriting.flow if self._rewriting else None

    def _restore(self) -> Change | None:
        walk = self._walk
        iterators = (each for each in walk.iterators.values() if each.position)
        # Carried gradients are back already, and the walk may have met their stand-ins.
        carried = {id(walk.gradients.get(id(each))) for each in self._subject.carried.owners()}
        mark = (each for each in walk.mark if id(each) not in carried)
        return self.guards.restore([*mark, *walk.caches, *iterators])

    def _attempt(self) -> Captured:
        subject, trace = self._subject, self._trace
        backend = subject.place.backend
        # What a forward pass saves must outlast other replays, until its backward.
        pool = saved_tensor_pool_of(self._pool) if trace.is_differentiable else self._pool
        self._suspects = strays.suspects(self.guards, trace)
        is_seen = self._has_trace and backend.capabilities.watches_operators
        with ExitStack() as self._cleanup:
            self._cleanup.enter_context(backend.semantics.drawing_from(self.guards.generators))
            self._cleanup.enter_context(capture_lock)  # other captures take over generators too
            seeds = self._cleanup.enter_context(_scrambled(self._walk.mark))
            if not trace.is_rewritten:  # or an earlier capture has been checked
                detector = strays.detector_for(subject.place, self._suspects, is_seen)
                self._detector = self._cleanup.enter_context(detector)
            try:
                self._capture = Capture(pool, subject.options.mode)
            except UnigraphError as error:
                raise refusal(Code.CAPTURE, str(error)) from error
            self._cleanup.callback(self._capture.abort)
            captured = self._record()
            if change := first_change(seeds):
                raise refusal(Code.STATE, str(change), "Seed the generator outside the function")
        kept = captured.executable.program.kept
        for each in [each for each in self._walk.mark if each.cell.kind == "gradient"]:
            if _block_of(backend, each.value) in kept or each.change():
                self._walk.read_gradients()
                self._walk.drain()
        if subject.missing_gradients(self.guards):
            raise Refusal(failures.changed_state(Change("a gradient", "was read or set")))
        return captured

    def _record(self) -> Captured:
        subject, capture, trace, guards = self._subject, self._capture, self._trace, self.guards
        self._keep_state()
        optimizes = subject.options.optimize and not self._is_plain
        self._rewriting = rewriting = Rewriting(capture, self._pool, trace, optimizes)
        self._cleanup.callback(rewriting.close)
        self._observer = observer = CallObserver(capture, rewriting.branches, self._detector)
        observer.fusion, observer.hides_capture = rewriting.fuser, not trace.reveals_capture
        self._host = host = HostCapture(capture, observer, trace, self._is_plain)
        self._cleanup.callback(self._close_host)
        if not self._has_trace:
            observer.on_gradients = partial(_stop_at_gradients, weakref.proxy(observer), capture)
        try:
            self._given = given = StaticInputs(
                capture, subject.call, self._walk, subject.carried, trace.is_differentiable, host
            )
        except Exception as raised:
            raise self._failed(raised, None) from raised
        self._cleanup.callback(given.grad_buffers.close)
        self._breaks = BreakRecorder(capture, observer, host, trace, guards, subject.carried, given)
        if subject.call.traced or subject.carried.slots or host.traces_reads:
            observer.outline = Outline(capture.program.kept)
            observer.outline.add_blocks(capture.memory_tracker.allocations)
        capture.memory_tracker.allocations.clear()
        watch, arrays = Watch(self._walk), len(guards.arrays)
        host.unmonitored = watch.monitor.paused
        watch.on_upload = partial(uploads.in_capture, capture, observer)
        if self._has_trace:  # a warm-up has seen any code that runs inside an operator
            observer.unmonitored = watch.monitor.paused
        with rewriting.around_call():
            result = self._call(watch)
        if fallback := self._stray() or subject.objection(guards):
            raise Refusal(fallback)
        if error := capture.diagnose(None):
            raise self._failed(error, error) from error
        if guards.if_used and observer.is_blind:
            raise Refusal(guards.if_used)
        rewriting.after_call(observer)
        if (
            change := watch.moved()
            or first_change(self._walk.caches)
            or given.change(trace.may_edit)
        ):
            raise Refusal(failures.changed_state(change))
        if trace.is_differentiable and len(guards.arrays) > arrays:
            raise Refusal(failures.needs_warm_up("it uses other arrays"))
        is_suspect = guards.foreign or observer.uses_extensions
        if is_suspect and not (self._suspects or self._detector or capture.device.is_host):
            raise Refusal(failures.needs_warm_up("it calls another library"))
        carried = (result, given.left, given.edits) if subject.carried or given.edits else result
        if observer.outline:
            self._outline = observer.outline.ending_in(carried, capture.backend, guards.ids)
        if self._is_plain or (trace.fused_feeds and not trace.fusion):
            raise refusal(Code.CAPTURE, "only its outline was wanted")
        outputs = Outputs(carried, capture, given, guards)
        if trace.is_differentiable:
            older = {*guards.ids, *map(id, given.arguments.parts)}
            effects, containers = (given.left, given.edits), given.arguments.containers
            self._holdings = Holdings(capture.backend, result, effects, older, containers)
        backward = given.backward(outputs, observer.spent)
        if bool(backward) != trace.is_differentiable:
            raise Refusal(failures.needs_warm_up("its results need other gradients"))
        captured = self._end(outputs)
        captured.executable.backward = backward
        return captured

    def _close_host(self) -> None:
        self.has_tracers, self.untraceable = self._host.tracing.has_tracers, self._host.untraceable
        self.was_asked = self._observer.was_asked
        self._host.close()
        self._observer.unmonitored = nullcontext

    def _keep_state(self) -> None:
        storages = [each.storage for each in self.guards.arrays]
        for storage in (
            *storages,
            *(each.storage for each in self._subject.call.in_place.values()),
        ):
            self._capture.program.keep(*storage)

    def _call(self, watch: Watch) -> Any:
        subject, capture, detector = self._subject, self._capture, self._detector
        semantics, state = capture.backend.semantics, Ranges(capture.program.kept).extents
        host, has_arrays = self._host, bool(subject.call.host_arrays())
        follows_values = host.traces_reads or (has_arrays and self._trace.host.may_be_traced)
        swaps = semantics.stand_ins(host) if has_arrays and not self._is_plain else {}
        try:
            with (
                in_users_globals(self.guards, swaps) if swaps else nullcontext(),
                self._given.in_place() as arguments,
                detector.armed(capture.stream.handle, state) if detector else nullcontext(),
                watched(semantics, self._observer, subject.options.split_ops, self._breaks),
                semantics.watch_host_values(host) if follows_values else nullcontext(),
                watch.monitor,
            ):
                capture.flow.state_check = BodyChecks(
                    capture, self._observer, watch, self._given.lent
                )
                return arguments.call(subject.function)
        except Refusal:
            raise
        except BaseException as raised:
            host.tracing.stop()
            self._settle(raised)
            raise
        finally:
            capture.flow.state_check = None
            host.tracing.stop()
            watch.close()

    def _stray(self) -> Fallback | None:
        if not (self._detector and (stray := self._detector.found())):
            return None
        self._capture.abort()
        self._capture.backend.semantics.forget_errors()
        return strays.stray_fallback(stray, self._suspects)

    def _settle(self, raised: BaseException) -> None:
        """Keep the work before the user's own exception, or raise to have the call made again."""
        is_interrupt = not isinstance(raised, Exception)
        if fallback := self._stray():
            if is_interrupt:
                return
            raise Refusal(fallback) from raised
        error = self._capture.blame(raised) or self._capture.diagnose(None)
        is_own = is_interrupt or (
            not self._trace.is_rewritten and raised_by_user(raised) and not is_from_device(raised)
        )
        needs_host = self._host.progress or self._subject.call.traced or self._is_plain
        is_plain = not (needs_host or self._subject.carried or self._has_gradients())
        is_plain &= not self._subject.options.buckets  # only padding may have led to the error
        if not error and is_own and is_plain and not self._keeps_pool_arrays():
            with suppress(Refusal):
                executable = self._end(None).executable
                if not executable.entangled(self._subject.call):
                    self._before_exception = executable
                    return
        if not is_interrupt:
            raise self._failed(raised, error) from raised

    def _keeps_pool_arrays(self) -> bool:
        """Whether the call left arrays in its state or arguments, which replays may overwrite."""
        if self._given.change(may_edit=False):
            return True
        if not self.guards.change():
            return False
        with self._capture.backend.semantics.unwatched():
            arrays = survey(self._subject.roots, self._subject.place).arrays
            arrays += self._subject.walk(self.guards.usage).finish().arrays
        return any(
            self._capture.memory_tracker.allocated(each.storage.extent.start) for each in arrays
        )

    def _has_gradients(self) -> bool:
        is_given = self._subject.call.differentiable or self._trace.is_differentiable
        return bool(is_given or self._observer.tracks_gradients)

    def _failed(self, raised: BaseException, error: CaptureError | None) -> Refusal:
        semantics, fallback = self._capture.backend.semantics, self._observer.fallback
        if self._observer.is_blind:
            fallback = fallback or self.guards.if_used
        is_known = semantics.classify(raised, self._has_gradients())
        if self._suspects and not is_known and involves_default_stream(raised):
            stray = Stray("work", "the default stream")
            fallback = fallback or strays.stray_fallback(stray, self._suspects)
        libraries = [each.semantics for each in self._capture.libraries]
        return Refusal(fallback or failures.failed(libraries, raised, error, self._has_gradients()))

    def _end(self, outputs: Outputs | None) -> Captured:
        capture, observer, subject, trace = (
            self._capture,
            self._observer,
            self._subject,
            self._trace,
        )
        assert self._rewriting
        self._rewriting.require_followed(observer)
        self._keep_state()
        for name in self.guards.usage.guests & capture.guests.keys():
            capture.program.add_guest(capture.guests[name])
        try:
            program = capture.end()
        except CaptureError as error:
            raise self._failed(error, error) from error
        program.events += checks.recorded_events(program, self.guards)
        checks.require_self_contained(program)
        breaks, host = self._breaks.steps, self._host
        checks.require_device_work(program, subject.call, self.guards)
        playback = playback_of(program, self._pool, host, self.guards, outputs)
        host.upload_constants()
        is_opaque = program.has_untraced_nodes() or capture.uses_raw_pointers or observer.is_blind
        writes = Ranges(extent for access in program.accesses for extent in access.writes)
        uses = Ranges(extent for each in program.accesses for extent in (*each.reads, *each.writes))
        checks.require_safe_breaks(program, breaks, trace, self.guards, is_opaque)
        # A custom operator may write tensors that are not among its arguments.
        may_write_any = is_opaque or observer.has_untrusted
        kept, reaches_all = list(program.kept), may_write_any or bool(breaks)
        outside = Ranges(each for each in kept if reaches_all or uses.overlaps(each))
        versioned, versioned_state = self._given.versioned()
        # A replay that is undone could have overwritten a borrowed result among its arguments.
        is_undoable = playback and program.has_breaks
        must_own = is_undoable or subject.carried or self._given.edits or trace.is_differentiable
        is_resumable = breaks and not is_opaque
        executable = Executable(
            program,
            self._pool,
            self._given.inputs(None if is_opaque else (uses, writes)),
            outputs,
            borrows=subject.options.outputs == "borrowed" and not must_own,
            carried=subject.carried,
            versioned=versioned,
            versioned_state=versioned_state,
            outside=outside,
            written=outside if reaches_all else Ranges(filter(outside.overlaps, writes.extents)),
            allocations=capture.memory_tracker.allocations if is_resumable else None,
            uses_raw_pointers=capture.uses_raw_pointers,
            uses_libraries=reaches_all or observer.uses_libraries,
            uses_collectives=observer.uses_collectives,
            edits_arguments=bool(self._given.edits),
            has_eager_calls=bool(breaks),
            playback=playback,
            retained=self._given.retained(),
        )
        add_rollback(executable, None if may_write_any else program.accesses, self.guards)
        program.accesses.clear()  # only a graph made by hand has its pointers replaced
        trace = self._rewriting.finish(observer, executable)
        return Captured(executable, self.guards, trace, host.tracing, self._outline, self._holdings)


@contextmanager
def _scrambled(mark: list[ValueGuard]) -> Iterator[list[ValueGuard]]:
    """A capture draws nothing. Gives the random states, which must not move."""
    places = [at for at, each in enumerate(mark) if each.cell.scramble]
    saved = [mark[at] for at in places]
    try:
        for each in saved:
            each.cell.scramble()  # type: ignore[misc]
        for at, (cell, _) in zip(places, saved, strict=True):
            mark[at] = ValueGuard(cell, cell.get())
        yield [mark[at] for at in places]
    finally:
        for at, each in zip(places, saved, strict=True):
            each.restore()
            mark[at] = each


def _block_of(backend: Backend, value: Any) -> Extent | None:
    """Return the memory of one of the backend's arrays, or None for any other value."""
    try:
        return backend.storage(value).extent if backend.owns(value) else None
    except (TypeError, RuntimeError):  # a sparse array has no block, so no graph can use it
        return None


def _stop_at_gradients(observer: CallObserver, capture: Capture) -> None:
    """Before the operator runs: the history that it might give to state could not be undone."""
    observer.fallback = observer.fallback or failures.needs_warm_up("it needs gradients")
    raise capture.fail("it needs gradients, and has had no warm-up")
