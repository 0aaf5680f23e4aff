"""Makes a call both as a replay and eagerly, and drops a graph whose results differ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unigraph.runner.autograd.lending import lending
from unigraph.runner.builder import Builder
from unigraph.runner.cache.entry import CacheEntry, CacheLine
from unigraph.runner.fallback import Refusal
from unigraph.runner.nesting import inline
from unigraph.runner.options import Options
from unigraph.runner.passes.verify import Verdict, mismatch_error, mismatch_fallback, verify
from unigraph.runner.record.failures import other_path_fallback
from unigraph.runner.replay.executable import Executable
from unigraph.runner.signature.call import Call
from unigraph.runner.stats import Report


class Checker:
    """Checks the replays of one function. Each method returns the eager call's result."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        report: Report,
        on_mismatch: Callable[[Any, Any], object],
    ) -> None:
        self._function, self._options = function, options
        self._report, self.on_mismatch = report, on_mismatch

    def compare_bits(
        self,
        builder: Builder,
        line: CacheLine,
        entry: CacheEntry,
        executable: Executable,
        call: Call,
    ) -> Any:
        """Make the first call of a graph whose code knew of the capture, and so may differ."""
        if not executable.can_be_undone:
            fallback = other_path_fallback("cannot be compared with eager")
            with builder.locked():
                builder.give_up(line, fallback, entry.guards)
            raise Refusal(fallback)
        verdict = self._verdict(entry, executable, call, replace(self._options, rtol=0, atol=0))
        if verdict.mismatch:
            self._report.eager_calls += 1
            with builder.lock:  # with no time limit, since a refusal would make the call again
                builder.give_up_after(line, other_path_fallback("gives other bits"), None)
        else:
            self._report.fast_path.replays += 1
            executable.may_differ = False
        return verdict.eager

    def verify(
        self,
        builder: Builder,
        line: CacheLine,
        entry: CacheEntry,
        executable: Executable,
        call: Call,
    ) -> Any:
        """Make a call that the option `verify` has picked."""
        verdict = self._verdict(entry, executable, call, self._options)
        self._report.fast_path.replays += 1
        if verdict.mismatch and self._options.on_verify:
            self.on_mismatch(verdict.eager, verdict.graph)
        elif verdict.mismatch:
            with builder.lock:
                builder.give_up(line, mismatch_fallback(), entry.guards)
            raise mismatch_error(self._report.name, verdict.mismatch)
        return verdict.eager

    def _verdict(
        self, entry: CacheEntry, executable: Executable, call: Call, options: Options
    ) -> Verdict:
        with inline(), lending.kept_off:
            return verify(executable, call, entry.guards, self._function, options)
