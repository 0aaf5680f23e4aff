"""Asks the policy about each call that has no graph, and words the reason if it has to wait."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from unigraph.runner.cache.entry import CacheLine, Ready
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.host.script import SideExit, Site
from unigraph.runner.policy import Delay, Policy, thresholds
from unigraph.runner.record.warmup import WarmUp
from unigraph.runner.signature.arguments import CARRIED, REBOUND
from unigraph.runner.signature.call import Call, CallKey
from unigraph.runner.stats import Report

_CHANGING_REMEDY = (
    "Pad sizes with buckets=, pass changing numbers as device arrays, reuse static arguments and "
    "objects, or raise max_graphs"
)
_STATE_REMEDY = (
    "Keep changing values in device arrays and update those in place, and change other state "
    "outside the function"
)
_VALUE_REMEDY = (
    "Keep that on the device, as with torch.where; or read it with item(), and only compare, "
    "return or store it"
)
_LOOP = Fallback(
    Code.LIMIT, "it is a whole loop, which is captured only for arguments whose sizes keep coming"
)
_OVER_BUDGET = "it waits for a graph, since capturing has so far cost more than replays have saved"


def case_of(key: CallKey, side_exit: SideExit | None) -> Hashable:
    """Return what stands for a signature or a path in the policy, and keeps no object alive."""
    return hash(key), side_exit


class Admission:
    """Gives a `Fallback` for a call that waits. One that `may_pass` brings no warning."""

    def __init__(self, policy: Policy, report: Report, is_raising: bool) -> None:
        """With `is_raising`, the user would rather have every attempt made than a call wait."""
        self._policy, self._report, self._is_raising = policy, report, is_raising
        self._changes = _SignatureChanges()
        self._unused: list[tuple[weakref.ref[Ready], int]] = []  # each with the replays before it
        self._objects: dict[Hashable, list[weakref.ref[object]]] = {}
        self._dead: deque[object] = deque(maxlen=thresholds.DEAD_OBJECTS)
        """The references to the latest objects in signatures that have died."""
        self._failure: Fallback | None = None
        self._shapes: dict[int, dict[tuple[Site, int], object]] = {}  # of the latest warm-up
        self._is_loop = False  # whether the latest warm-up was of a loop such as `generate`
        self._faults = self._waits = self._replays = self._insisting = 0

    @contextmanager
    def insisting(self) -> Iterator[None]:
        """Let no call wait during the block, in which the user has asked for its graphs."""
        self._insisting += 1
        try:
            yield
        finally:
            self._insisting -= 1

    def for_signature(
        self,
        key: CallKey,
        call: Call,
        untraced: dict[int, Fallback],
        is_warm: bool = False,
        is_free: bool = False,
    ) -> Fallback | None:
        """Ask about a new signature. Its warm-up `is_free` if that is a plain eager call.

        `untraced` says why changing numbers are among its parts.
        """
        changes = self._changes
        changes.add(key, call)
        self._note_objects(case := case_of(key, None), call)
        is_mortal = case in self._objects and len(self._dead) >= thresholds.DEAD_OBJECTS
        are_numbers = changes.numbers_in_a_row >= thresholds.NEW_NUMBERS
        least = 2 if are_numbers or (is_mortal and self._report.hits <= 0) else 1
        is_loop = self._is_loop and self._report.hits <= 0
        recurrences = thresholds.FIRST_RECURRENCES if is_loop else least
        if not (delay := self._delay(case, not is_warm, recurrences, is_free=is_free)):
            return None
        if is_loop and not self._is_raising:
            return _LOOP
        reason = f"{changes.commonest} keeps changing, so only calls that come again are captured"
        fallback = Fallback(Code.LIMIT, reason, _CHANGING_REMEDY)
        is_sure = are_numbers and changes.has_float  # an integer may be an index, and come round
        labels = call.arguments.labels()
        for number, why in untraced.items():
            if labels[number] in changes.latest:
                reason = f"{labels[number]} keeps changing, and cannot be traced: {why.reason}"
                fallback = Fallback(Code.LIMIT, reason, why.remedy, why.where)
                is_sure |= call.arguments.owners[number] == REBOUND
                break
        return self._worded(delay, fallback, 0 if is_sure else thresholds.PATIENCE_FOR_SIGNATURES)

    def _note_objects(self, case: Hashable, call: Call) -> None:
        """Keep a new lambda from passing for a dead one, whose id is in the same signature."""
        if not all(each() is not None for each in self._objects.pop(case, ())):
            self._policy.forget(case)
        if mortal := [each for each in call.by_identity if type(each).__weakrefoffset__]:
            self._objects[case] = [weakref.ref(each, self._dead.append) for each in mortal]
        if len(self._objects) > thresholds.MOST_REMEMBERED:
            del self._objects[next(iter(self._objects))]

    def for_line(
        self, key: CallKey, line: CacheLine, side_exit: SideExit | None, is_new: bool
    ) -> Fallback | None:
        """Ask about a known signature. `is_new` if no entry is warming for its state and path."""
        least = 2 if side_exit and side_exit.is_continuous else 1
        if not (delay := self._delay(case_of(key, side_exit), is_new, least, bool(side_exit))):
            return None
        if side_exit:
            reason = "it goes by a value that keeps changing, so only paths that come again are "
            fallback = Fallback(Code.LIMIT, f"{reason}captured", _VALUE_REMEDY, side_exit.where)
            patience = (
                thresholds.PATIENCE_FOR_VALUES if least > 1 else thresholds.PATIENCE_FOR_PATHS
            )
            return self._worded(delay, fallback, patience)
        if is_new and line.changes.total() >= thresholds.CHANGES_OF_STATE:
            reason = f"its state keeps changing between calls: {line.changes.most_common(1)[0][0]}"
            return self._worded(delay, Fallback(Code.LIMIT, reason, _STATE_REMEDY), 0)
        reason = "its earlier warm-ups and graphs were not used again, so it tries more seldom"
        fallback = Fallback(Code.LIMIT, reason, _CHANGING_REMEDY)
        return self._worded(delay, fallback, thresholds.PATIENCE_FOR_SIGNATURES)

    def _delay(
        self, case: Hashable, is_new: bool, least: int, is_path: bool = False, is_free: bool = False
    ) -> Delay | None:
        policy = self._policy
        self._note_reuses()
        is_forced = self._is_raising and not is_path  # which way a call goes is up to its data
        if is_forced and policy.unused_attempts >= thresholds.MOST_UNUSED_IF_RAISING:
            return Delay.UNREPEATED
        if is_forced or self._insisting or policy.owes(case):
            policy.admit(case, is_new)
            return None
        return policy.delay(case, is_new, least, is_free)

    def _worded(self, delay: Delay, unrepeated: Fallback, patience: int) -> Fallback:
        """Return the reason for a delay. It brings a warning once waits outnumber replays."""
        if delay is Delay.BUDGET:
            return Fallback(Code.LIMIT, _OVER_BUDGET, may_pass=True)
        replays = self._report.hits  # one that captures gains nothing
        self._waits, self._replays = max(self._waits - (replays - self._replays), 0) + 1, replays
        if delay is Delay.FAILURES and self._failure:
            return replace(self._failure, may_pass=False)
        is_forced = self._is_raising and unrepeated.remedy is not _VALUE_REMEDY
        return replace(unrepeated, may_pass=self._waits <= patience and not is_forced)

    def _note_reuses(self) -> None:
        """Tell the policy of graphs that have been used again, which the fast path does not."""
        alive = [(ready, at) for reference, at in self._unused if (ready := reference())]
        self._unused = [(weakref.ref(ready), at) for ready, at in alive if ready.recency() <= at]
        for _ in range(len(alive) - len(self._unused)):
            self._policy.note_reuse()

    def note_known_signature(self) -> None:
        self._changes.end_run()

    def note_capture(self, case: Hashable, ready: Ready) -> None:
        self._policy.note_capture(case)
        self._unused.append((weakref.ref(ready), self._report.replays))

    def note_failure(self, case: Hashable, fallback: Fallback) -> None:
        self._policy.note_failure(case)
        self._failure, self._faults = fallback, 0

    def objection(self, call: Call, done: WarmUp) -> Fallback | None:
        """Return why no graph would be used again, if two warm-ups of one signature show that.

        A replay checks each shape that depends on data. If several have changed from one call to
        the next, hardly any call would pass all of those checks.
        """
        pairs = zip(call.tokens, call.arguments.owners, strict=True)
        signature = hash(tuple(each for each, owner in pairs if owner not in CARRIED))
        shapes = done.findings.host.shapes()
        earlier, self._shapes = self._shapes.get(signature, {}), {signature: shapes}
        moved = [key for key, each in shapes.items() if earlier.get(key, each) != each]
        if self._is_raising or self._report.hits > 0 or len(moved) <= thresholds.MOST_MOVING_SHAPES:
            return None
        (site, _), *_ = moved
        reason = f"{site.name} gives other sizes at each call, which depend on the data"
        return Fallback(
            Code.HOST, reason, "Keep sizes fixed, as with a mask or padding", site.where
        )

    def note_warm_up(self, case: Hashable, done: WarmUp, is_first: bool, has_modules: bool) -> None:
        """Count a run of new signatures whose first warm-ups changed state as a failure."""
        fault = done.fault
        self._is_loop = has_modules and done.reads_often and not done.findings.needs_gradients
        if done.findings.host.reads > thresholds.MOST_READS:
            self._policy.note_setback(is_hopeless=not self._is_loop)
        if is_first or not fault:
            self._faults = self._faults + 1 if fault else 0
        if fault and self._faults >= thresholds.FAULTS_A_FAILURE:
            self.note_failure(case, fault)


class _SignatureChanges:
    """How new signatures differ from the ones before them, for a reason to name."""

    def __init__(self) -> None:
        self.latest: list[str] = []
        """The parts in which the latest differs."""
        self.has_float = False
        self.numbers_in_a_row = 0
        self._last: dict[str, object] | None = None
        self._counts: Counter[str] = Counter()
        self._is_in_run = False

    @property
    def commonest(self) -> str:
        return self._counts.most_common(1)[0][0] if self._counts else "the call"

    def add(self, key: CallKey, call: Call) -> None:
        now = dict(zip(call.arguments.labels(), call.tokens, strict=True))
        now["the framework's mode"] = key.modes
        last, self._last = self._last or now, now
        if not (changed := [name for name in now | last if now.get(name) != last.get(name)]):
            return
        if not self._is_in_run:
            self._counts.clear()
        self.latest, self._is_in_run = changed, True
        self._counts.update(changed)
        kinds = {_kind_of(now.get(name)) for name in changed}
        self.has_float = float in kinds
        self.numbers_in_a_row = self.numbers_in_a_row + 1 if kinds <= {int, float} else 0

    def end_run(self) -> None:
        self._is_in_run, self.numbers_in_a_row = False, 0


def _kind_of(token: object) -> object:
    return token[0] if type(token) is tuple and token and type(token[0]) is type else None
