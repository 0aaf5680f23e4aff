"""The dispatcher of a function that has buckets."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, cast

from unigraph.location import warn
from unigraph.runner.autograd.lending import lending
from unigraph.runner.buckets.check import Unpaddable, compare, eager_breaks
from unigraph.runner.buckets.evidence import Evidence, Sample, versions_of
from unigraph.runner.buckets.padding import Padding, Shapes
from unigraph.runner.builder import Builder
from unigraph.runner.cache.entry import CacheEntry, CacheLine, Ready
from unigraph.runner.fallback import Code, Fallback, Refusal
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.recognition import known_containers
from unigraph.runner.host.script import GuardFailure
from unigraph.runner.nesting import inline
from unigraph.runner.passes.verify import mismatch_error
from unigraph.runner.record.findings import Findings
from unigraph.runner.record.subject import Subject
from unigraph.runner.record.warmup import WarmUp
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.privacy import sharing_check
from unigraph.runner.request import Request
from unigraph.runner.runner import Runner
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.signature.call import Call, CallKey
from unigraph.runner.stats import log

_MASK_REMEDY = (
    "Mask the padding out, and pass what depends on the real length as an array; or, if this is "
    "only rounding, set rtol and atol"
)
_MOST_EXTRA_CALLS = 6  # for first-use set-up and failed tries, before a size falls back


def _with_progress(title: str, sizes: Iterable[int]) -> Iterable[int]:
    if not (sys.stderr and sys.stderr.isatty()):  # even a disabled tqdm starts a thread
        return sizes
    from tqdm import tqdm  # type: ignore[import-untyped]

    return cast(Iterable[int], tqdm(sizes, title, unit="size"))


class BucketRunner(Runner):
    """Serves a call from its bucket's graph, if checks show that the padding changes nothing.

    Only graphs are padded. Warm-ups and fallbacks get the caller's own arguments.
    """

    def clear(self) -> None:
        super().clear()
        self._evidence = weakref.WeakKeyDictionary[Executable, Evidence]()
        self._lines_with_breaks = weakref.WeakSet[CacheLine]()
        self._mismatch: Fallback | None = None
        """Set by the first check that fails. It discredits the other graphs' checks too."""
        self._told: set[str] = set()

    def submit(self, arguments: Arguments, builder: Builder, stop: GuardFailure | None) -> Any:
        assert self.options.buckets
        if self._mismatch:
            return super().submit(arguments, builder, stop)
        plain = Request(arguments)
        plain.may_bypass = False
        if stop:  # from the fast path, whose graph is for the real size
            plain.taken.note(stop)
            return self.dispatch(plain, builder)
        fallback = None
        try:
            padding = Padding(self.options.buckets, arguments, self.options.static)
        except Refusal as refused:
            fallback = refused.fallback
        if fallback:
            return self.run_eagerly(plain, fallback)
        if padding.arguments is not arguments:
            request = _PaddedRequest(padding, self.options.buckets.masked, self._lines_with_breaks)
            try:
                return self.dispatch(request, builder)
            except Unpaddable as refused:
                fallback = refused.fallback
            self._tell_unpadded(fallback)
        return self.dispatch(plain, builder)

    def _tell_unpadded(self, fallback: Fallback) -> None:
        if fallback.reason not in self._told:
            self._told.add(fallback.reason)
            self.report.count(f"not padded: {fallback.summary}")
            message = (
                f"{self.report.name} is not padded, and needs a graph for each size: {fallback}"
            )
            log.warning("%s", message)
            if self.options.fallback != "silent":
                warn(message)

    def run_eagerly(
        self, request: Request, fallback: Fallback | None, is_final: bool = False
    ) -> Any:
        has_failed = is_final and request.line and request.line.failures
        if fallback and has_failed and isinstance(request, _PaddedRequest):
            # The warm-ups had the real size, so the bucket's size may be what failed the capture.
            remedy = "If it sets something up for each size, call capture_buckets first"
            remedy += f". {fallback.remedy}" if fallback.remedy else ""
            raise Unpaddable(f"at its bucket's size, {fallback.reason}", remedy, fallback.where)
        return super().run_eagerly(request, fallback, is_final)

    def _replay(
        self,
        request: Request,
        builder: Builder,
        key: CallKey,
        entry: CacheEntry,
        ready: Ready,
        call: Call,
    ) -> Any:
        if not isinstance(request, _PaddedRequest):
            return super()._replay(request, builder, key, entry, ready, call)
        executable, guards, padding = ready.executable, entry.guards, request.padding
        if fallback := request.gradient_fallback(ready.warming.findings):
            return self.run_eagerly(request, fallback)
        is_shared = sharing_check(executable, call, guards)
        if request.objection(executable) or (is_shared and is_shared(call.arguments.parts)):
            return super()._replay(request, builder, key, entry, ready, call)  # it falls back
        evidence = self._evidence.setdefault(executable, Evidence())
        if evidence.obstacle:
            raise Unpaddable(evidence.obstacle.reason, evidence.obstacle.remedy)
        shapes, every = evidence.shapes_for(padding), self.options.verify
        if shapes is None and evidence.defers_check():
            self.report.count("its padding has not been checked for such a call")
            return self.run_eagerly(request, None)
        is_verified = bool(every) and (self.report.replays + 1) % every == 0
        if shapes is None or is_verified or (not self.frozen and evidence.is_stale(guards)):
            ready.last_used = self.report.replays
            return self._check(executable, call, guards, padding, shapes, is_verified)
        result = super()._replay(request, builder, key, entry, ready, call)
        evidence.replays += 1
        padding.write_back(request.written)
        return padding.cut(result, shapes, guards.ids)

    def _check(
        self,
        executable: Executable,
        call: Call,
        guards: GuardSet,
        padding: Padding,
        expected: Shapes | None,
        is_verified: bool,
    ) -> Any:
        """Make the call unpadded, and note whether a padded replay would have done the same.

        `expected` are the result's shapes, if earlier checks vouch for this call. If they do, and
        it is `verify`'s turn, a mismatch is reported in that option's way.
        """
        evidence, versions = self._evidence.setdefault(executable, Evidence()), versions_of(guards)
        sample = Sample(padding) if expected is None else None
        is_verified &= expected is not None
        try:
            with inline(), lending.kept_off:
                found = compare(executable, call, guards, padding, self.function, self.options)
        except Unpaddable as refused:
            evidence.obstacle = refused.fallback
            raise
        eager, graph, mismatch = found.verdict
        evidence.obstacle = found.obstacle
        if not mismatch:
            evidence.note_fresh(versions)
            if found.real != expected:
                evidence.add(padding.length, sample or Sample(padding), found)
            self.fast_path.replays += 1
            return eager
        self.report.eager_calls += 1
        mismatch = f"padded from {padding.length} to {padding.size}, {mismatch}"
        reason = f"it does not ignore padding: {mismatch}"
        if any(each.replays for each in self._evidence.values()):
            reason += ". Earlier checks passed, so earlier results may be wrong"
        self._mismatch = Fallback(Code.PADDING, reason, _MASK_REMEDY)
        if is_verified and not self.options.on_verify:
            raise mismatch_error(self.report.name, mismatch)
        self._tell_unpadded(self._mismatch)
        if is_verified:
            self._on_mismatch(eager, graph)
        return eager

    def capture_all(self, example: Arguments) -> None:
        buckets, report = self.options.buckets, self.report
        assert buckets
        for size in _with_progress(f"Capturing {report.name}", buckets.sizes[::-1]):
            replays = report.replays
            for _ in range(self.options.warmup + _MOST_EXTRA_CALLS):
                resized = Padding(buckets, example, self.options.static, size).arguments
                with self._admission.insisting():
                    self.miss(resized.args, resized.kwargs)
                if report.replays > replays:
                    break


class _PaddedRequest(Request):
    """A call that is keyed, captured and replayed with its padding, and otherwise made without."""

    def __init__(
        self, padding: Padding, is_masked: bool, lines_with_breaks: weakref.WeakSet[CacheLine]
    ) -> None:
        super().__init__(padding.arguments)
        self.padding, self.may_bypass = padding, False
        self._is_masked, self._lines_with_breaks = is_masked, lines_with_breaks

    def may_capture(self, subject: Subject, state: Callable[[], GuardSet]) -> bool:
        if self.line in self._lines_with_breaks:  # whose results were noted at the real size
            raise eager_breaks()
        return True

    def eager_arguments(self) -> Arguments:
        return self.padding.original

    def review(self, warm_up: WarmUp) -> Fallback | bool:
        if warm_up.findings.breaks and self.line:
            self._lines_with_breaks.add(self.line)
        return self.gradient_fallback(warm_up.findings) or True

    def gradient_fallback(self, findings: Findings | None) -> Fallback | None:
        """Return why a call that computes gradients is not padded, unless the user allows it."""
        if self._is_masked or not (findings and findings.tracks_gradients):
            return None
        remedy = "If it adds nothing to them, say so with Buckets(masked=True)"
        return Fallback(Code.PADDING, "padding might add to its gradients", remedy)

    def objection(self, executable: Executable) -> Fallback | None:
        identities = self.guards.identities if self.guards else ()
        if any(id(each.array) in identities for each in self.padding.originals()):
            reason = "it tells an argument to pad from others by identity"
            return Fallback(Code.PADDING, reason, "Leave that out of Buckets(args=...)")
        if self.guards and known_containers(self.padding.original, self.guards):
            reason = "it tells a container among its arguments from others by identity"
            return Fallback(Code.PADDING, reason, "Pass a string or an enum in its place")
        memory = executable.outside if executable.writes_inputs else executable.written
        if not self.padding.shares_memory_with(memory):
            return None
        reason = "an argument to pad is also state that is written"
        return Fallback(Code.PADDING, reason, "Pass a copy of it")
