"""Makes a call both as a replay and eagerly, and drops a graph whose results differ."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unigraph.runner.autograd.lending import lending
from unigraph.runner.builder import Builder
from unigraph.runner.cache.entry import CacheEntry, CacheLine
from unigraph.runner.nesting import inline
from unigraph.runner.options import Options
from unigraph.runner.passes.verify import mismatch_error, mismatch_fallback, verify
from unigraph.runner.replay.executable import Executable
from unigraph.runner.signature.call import Call
from unigraph.runner.stats import Report


class Checker:
    """Checks the replays of one function."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        report: Report,
        on_mismatch: Callable[[Any, Any], object],
    ) -> None:
        self._function, self._options = function, options
        self._report, self.on_mismatch = report, on_mismatch

    def verify(
        self,
        builder: Builder,
        line: CacheLine,
        entry: CacheEntry,
        executable: Executable,
        call: Call,
    ) -> Any:
        """Make a call that the option `verify` has picked, and return the eager call's result."""
        with inline(), lending.kept_off:
            verdict = verify(executable, call, entry.guards, self._function, self._options)
        self._report.fast_path.replays += 1
        if verdict.mismatch and self._options.on_verify:
            self.on_mismatch(verdict.eager, verdict.graph)
        elif verdict.mismatch:
            with builder.lock:
                builder.give_up(line, mismatch_fallback(), entry.guards)
            raise mismatch_error(self._report.name, verdict.mismatch)
        return verdict.eager
