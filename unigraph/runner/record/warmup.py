"""An eager call, watched to see whether a replay could stand in for it."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, NamedTuple, cast

from unigraph.backend import Host
from unigraph.runner.autograd.lending import lending
from unigraph.runner.autograd.results import judge
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.ground import Exploring
from unigraph.runner.guards.guard import Change
from unigraph.runner.guards.guard_set import GuardSet, Usage, first_change
from unigraph.runner.guards.slot import Slot
from unigraph.runner.guards.watch import Watch
from unigraph.runner.host.script import Reads
from unigraph.runner.nesting import watched
from unigraph.runner.policy import thresholds
from unigraph.runner.record import cached_casts, failures, uploads
from unigraph.runner.record.failures import moving_state, with_advice
from unigraph.runner.record.findings import Findings
from unigraph.runner.record.host_call_log import HostCallLog
from unigraph.runner.record.observer import CallObserver
from unigraph.runner.record.reads import ReadLog
from unigraph.runner.record.static_inputs import change_to_arguments
from unigraph.runner.record.subject import Subject
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.state import rebinding
from unigraph.runner.state.edits import EditWatch


class WarmUp(NamedTuple):
    result: Any
    findings: Findings
    guards: GuardSet
    fallback: Fallback | None
    gradients: dict[int, Any]
    """As they were before the call, by their owner's id."""
    is_conclusive: bool
    """If not, an eager function may have set gradients before those were known of."""
    needs_identity: bool
    """Whether its objects grow their arrays or meet an eager function, which no copy would suit."""
    has_grown: bool
    """Whether it has replaced an array of its arguments' with one of another shape."""
    is_outdated: bool
    """Whether the next call will be hooked in another way, so that this one shows nothing."""

    @property
    def fault(self) -> Fallback | None:
        """What would rule out a capture, if every call were like this one."""
        if self.is_promising:
            return None
        if self.fallback:
            return self.fallback
        return with_advice(moving_state(self.findings.mutations[0]), self.guards)

    @property
    def reads_often(self) -> bool:
        """Whether the call reads the device as often as a loop over a model does."""
        return self.findings.host.reads > thresholds.MOST_STEP_READS

    @property
    def is_whole_loop(self) -> bool:
        return self.reads_often or self.findings.operators > thresholds.MOST_STEP_OPERATORS

    @property
    def is_promising(self) -> bool:
        is_steady = bool(self.findings.rebound) or not self.findings.mutations
        return self.is_outdated or (is_steady and not self.fallback)


def warm_up(subject: Subject, arguments: Arguments, seed: Usage, reads: Reads) -> WarmUp:
    """`arguments` may differ from the subject's, by padding. `reads` are a stopped replay's."""
    with lending.kept_off, subject.ground.hooks.installed():
        return WarmupTracer(subject, arguments, seed).run(reads)


class WarmupTracer:
    def __init__(self, subject: Subject, arguments: Arguments, seed: Usage) -> None:
        self._subject, self._arguments = subject, arguments
        self._backend = subject.place.backend
        self._walk = subject.walk(seed)

    def run(self, reads: Reads) -> WarmUp:
        subject, arguments, walk = self._subject, self._arguments, self._walk
        call, semantics = subject.call, self._backend.semantics
        footing, modules = Exploring(subject.ground, semantics), len(sys.modules)
        observer, watch = CallObserver(), Watch(walk, footing)
        hooks = subject.ground.hooks
        generation = hooks.generation
        breaks = HostCallLog(watch, *subject.place, subject.carried.slots, hooks)
        log = ReadLog(self._backend)
        observer.host, watch.on_upload = cast(Host, log), partial(uploads.in_warm_up, observer)
        lengths = rebinding.lengths(subject.carried.slots)
        modes, edit_watch = semantics.modes(), EditWatch(arguments.containers, arguments.tuples)
        in_place = [(each.array, semantics.version(each.array)) for each in call.in_place.values()]
        copied, autograd = (each.array for each in call.copied.values()), semantics.autograd
        grad_fns = list(filter(autograd.has_history, copied)) if autograd else []
        try:
            with (
                semantics.watch_backward(grad_fns) as passed,
                watched(semantics, observer, subject.options.split_ops, breaks, breaks.interceptor),
                watch.monitor,
            ):
                result = arguments.call(subject.function)
        except BaseException:
            footing.finish(id(subject), is_repeatable=False)
            raise
        finally:
            watch.close()
        marks = [each for each in walk.mark if each.cell.kind == "gradient"]
        if sets_gradients := any(each.change() for each in marks):
            walk.read_gradients()
            walk.drain()
        guards = walk.finish()
        effects = edit_watch.edits(), rebinding.left_since(subject.carried.slots, lengths)
        breaks.decline_sharing((result, effects))
        result, is_differentiable, fallback, second_order = judge(
            self._backend,
            result,
            arguments,
            effects,
            guards,
            observer.spent,
            observer.tracks_gradients,
            sets_gradients,
        )
        containers = set(map(id, (*arguments.containers, *arguments.tuples)))
        fallback = subject.objection(guards) or fallback
        fallback = fallback or breaks.fallback(containers, (result, effects))
        fallback = fallback or self._history_fallback([*in_place, *walk.versions], bool(passed))
        fallback = fallback or self._argument_fallback(guards)
        fallback = fallback or self._wrapper_fallback(guards, observer, is_differentiable)
        fallback = fallback or cached_casts.objection(semantics, guards, observer.cast)
        guards.usage.writes_weights |= cached_casts.writes_weights(
            semantics, guards, observer.written
        )
        operands = call.copied | call.in_place if arguments is call.arguments else {}
        # A padded call has copies of the containers, and an eager function may read the real ones.
        may_edit = not subject.options.buckets and all(each.is_method for each in breaks.results)
        change = breaks.moved or watch.moved()
        change = change or change_to_arguments(call, arguments, edit_watch, operands, may_edit)
        if not change and (shared := breaks.reach.changed()):
            change = Change(shared.first_path(), "was changed by an eager function")
        if semantics.modes() != modes:
            change = change or Change("the framework's mode", "changed")
        footing.finish(id(subject), is_repeatable=not (change or fallback or footing.habit))
        mutation = failures.with_cause(footing.habit, hooks) or change
        if mutation:
            hooks.hook_effects(guards.reached_functions())
        findings = Findings(
            breaks=tuple(breaks.results),
            host=log.findings(reads),
            mutations=(mutation,) if mutation else (),
            rebound=self._rebound(guards, watch) if change else (),
            moved_by_methods=tuple(subject.carried.lacks_slots(breaks.moves)),
            may_edit=may_edit,
            is_differentiable=is_differentiable,
            second_order=second_order,
            tracks_gradients=observer.tracks_gradients or is_differentiable,
            needs_gradients=bool(is_differentiable or sets_gradients or observer.spent),
            uses_extensions=observer.uses_extensions,
            uses_wrappers=observer.uses_wrappers or bool(guards.wrappers or arguments.wrappers),
            written=observer.written,
            has_drawn=bool(first_change(e for e in walk.mark if e.cell.kind == "device_random")),
            operators=observer.dispatched,
            hooks=generation,
        )
        gradients = {key: each.value for key, each in walk.gradients.items()}
        is_early = breaks.early_gradients in (None, len(gradients))
        is_conclusive = is_early or not guards.usage.reads_gradients
        # What the call has cached or imported was not there to be walked.
        has_new_state = first_change(walk.caches) or len(sys.modules) != modules
        if is_conclusive and not (mutation or fallback or has_new_state):
            walk.note_complete()
        replaced = (
            pair for pair in edit_watch.replacements() if all(map(self._backend.owns, pair))
        )
        grows = any(old.shape != new.shape and 0 not in old.shape for old, new in replaced)
        is_shown = not (breaks.touched | breaks.given).isdisjoint(map(id, arguments.records()))
        needs_identity = grows or is_shown
        is_outdated = hooks.generation != generation
        return WarmUp(
            result,
            findings,
            guards,
            fallback,
            gradients,
            is_conclusive,
            needs_identity,
            grows,
            is_outdated,
        )

    def _rebound(self, guards: GuardSet, watch: Watch) -> tuple[Slot, ...]:
        subject = self._subject
        if subject.options.buckets or any(watch.draws()):
            return ()
        return rebinding.slots_for_all_changes(guards, self._backend)

    def _argument_fallback(self, guards: GuardSet) -> Fallback | None:
        """Such an argument is keyed by identity, and so would only ever be warmed up."""
        autograd = self._backend.semantics.autograd
        given = (each.array for each in self._subject.call.in_place.values())
        owners = [each for each in given if id(each) in self._walk.gradients]
        if autograd and guards.usage.reads_gradients and any(map(autograd.has_history, owners)):
            return Fallback(
                Code.GRADIENTS,
                "it reads the gradient of an argument that is new at each call",
                "Pass the gradient as an argument of its own",
            )
        return None

    def _wrapper_fallback(
        self, guards: GuardSet, observer: CallObserver, is_differentiable: bool
    ) -> Fallback | None:
        """A tape has no stand-ins for wrappers, and so could not give them their gradients."""
        trained = filter(self._backend.semantics.requires_gradient, guards.wrappers)
        if is_differentiable and (observer.uses_wrappers or any(True for _ in trained)):
            return Fallback(
                Code.GRADIENTS,
                "its results need gradients through an array subclass",
                "Graph the whole training step, and return detached results",
            )
        return None

    def _history_fallback(self, versions: list[tuple[Any, int]], passed: bool) -> Fallback | None:
        semantics = self._backend.semantics
        autograd = semantics.autograd
        if passed:
            return Fallback(
                Code.GRADIENTS,
                "its backward reaches an argument that needs gradients",
                "Compute that argument inside the function, or detach it",
            )
        written = (array for array, old in versions if semantics.version(array) != old)
        if autograd and semantics.gradients_enabled() and any(map(autograd.has_history, written)):
            return Fallback(
                Code.GRADIENTS,
                "it adds to the history of an array that outlives the call",
                "Detach what it writes there, or return that and add it outside",
            )
        return None
