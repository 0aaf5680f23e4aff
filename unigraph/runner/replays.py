"""The calls of a graphed function that have a graph, and that no native launcher has served."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from unigraph.driver.api import DriverError
from unigraph.runner.autograd.lending import lending
from unigraph.runner.builder import Builder
from unigraph.runner.cache.entry import (
    CacheEntry,
    CacheLine,
    Ready,
)
from unigraph.runner.cache.install import install
from unigraph.runner.cache.judge import is_doubtful
from unigraph.runner.eager_calls import EagerCalls
from unigraph.runner.fallback import Code, Fallback, Refusal
from unigraph.runner.nesting import inline
from unigraph.runner.passes.verify import mismatch_error, mismatch_fallback, verify
from unigraph.runner.record.resume import resume
from unigraph.runner.replay.breaks import ReplayDiverged
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.privacy import sharing_fallback
from unigraph.runner.request import Request
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.signature.call import Call, CallKey
from unigraph.runner.stops import find_stopped, note_stop

_UNTIMED = nullcontext()


class Replays(EagerCalls):
    """The part of `Dispatcher` that replays from Python, and installs the native launcher."""

    def _replay(
        self,
        request: Request,
        builder: Builder,
        key: CallKey,
        entry: CacheEntry,
        ready: Ready,
        call: Call,
    ) -> Any:
        report, every, executable, line = (
            self.report,
            self.options.verify,
            ready.executable,
            request.line,
        )
        assert line
        if fallback := request.objection(executable) or sharing_fallback(
            executable, call, entry.guards
        ):
            return self.run_eagerly(request, fallback)
        has_paths = executable.playback and executable.playback.last_check >= 0
        line.trusted = entry if self._trusts(entry) and not has_paths else None
        ready.last_used = report.replays
        if every and (report.replays + 1) % every == 0:
            return self._verify(builder, line, entry, executable, call)
        stop = None
        try:
            with _UNTIMED if ready.is_timed else self._timings.first_replay(ready):
                result = executable.replay(call)
        except DriverError as error:
            if executable.replays or executable.program.has_breaks:  # or some of it may have run
                raise
            fallback = Fallback(Code.CAPTURE, f"the driver refused its graph. {error}")
            with builder.locked():
                builder.give_up(line, fallback, entry.guards)
            raise Refusal(fallback) from error
        except ReplayDiverged as raised:
            stop = raised
        if stop:
            return self.resume(stop, call.arguments)
        self.fast_path.replays += 1
        self._bypass.after_replay()
        self.parts.give_warnings()
        self.keying.structures.note_replay(call, executable.bytes_copied_back)
        may_judge = request.may_bypass and not self.options.split_ops and is_doubtful(executable)
        veto, cache = self._judge.holds_back if may_judge else None, self.builder.cache
        if veto:
            veto()
        if self._extension and not every and (self.frozen or not ready.is_due):
            with self._fast_path_lock:
                install(self._extension, cache, key, entry, ready, call, self._trusts(entry), veto)
        written = (each.leaf for each in executable.inputs if each.may_be_written)
        request.written = [*written, *call.in_place]
        return result

    def _verify(
        self,
        builder: Builder,
        line: CacheLine,
        entry: CacheEntry,
        executable: Executable,
        call: Call,
    ) -> Any:
        """Make a call that the option `verify` has picked, and return the eager call's result."""
        with inline(), lending.kept_off:
            verdict = verify(executable, call, entry.guards, self.function, self.options)
        self.fast_path.replays += 1
        if verdict.mismatch and self.options.on_verify:
            self._on_mismatch(verdict.eager, verdict.graph)
        elif verdict.mismatch:
            with builder.lock:
                builder.give_up(line, mismatch_fallback(), entry.guards)
            raise mismatch_error(self.report.name, verdict.mismatch)
        return verdict.eager

    def _trusts(self, entry: CacheEntry) -> bool:
        """Whether its guards are skipped. A guest's modes are among them, and not in the key."""
        return self.frozen and self.options.may_trust and not entry.guards.usage.guests

    def resume(self, stop: ReplayDiverged, arguments: Arguments) -> Any:
        """Finish a call whose replay has stopped after an eager call."""
        self.report.eager_calls += 1
        builder = self.builder
        found = find_stopped(stop, builder.cache)
        try:
            with self.ground.hooks.installed():
                return resume(
                    stop, self.function, arguments, found and found[1].guards, self.options
                )
        finally:  # only now, since the replay may hold a lock that a warm-up is waiting for
            if found:
                note_stop(stop, *found, builder, self.report, self.ground.hooks)
