"""Makes one part's calls: eagerly at first, then graphed, and eagerly again if that is faster."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from unigraph.capture import Pool
from unigraph.runner.cache.judge import Judge
from unigraph.runner.options import Options
from unigraph.runner.parts.modules import children_of, diverter_of
from unigraph.runner.policy import thresholds
from unigraph.runner.signature.placement import Placement
from unigraph.runner.stats import Report, Stats, log

_NO_GAIN = "its replays were no faster than its eager calls"


class PartRunner(Protocol):
    """A graphed function of a module and its arguments."""

    function: Callable[..., Any]
    report: Report

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def stats(self) -> Stats: ...

    def pools(self) -> set[Pool]: ...

    def freeze(self) -> None: ...


RunnerMaker = Callable[[Callable[..., Any], Options, str], PartRunner]
"""Takes the function, its options and the module's path."""


class Part:
    """A module that an eager call calls outside any other, with the runner that graphs it.

    The `args` of its methods begin with the module.
    """

    def __init__(self, path: str, module: Any, place: Placement) -> None:
        diverter = diverter_of(module)
        assert diverter
        self.path, self.module, self.place = path, weakref.ref(module), place
        self.plain = diverter.plain
        """Makes an eager call of a module, which it takes first."""
        self.runner: PartRunner | None = None
        self.seconds: float | None = None
        """The time of its quickest eager call, once it has had one."""
        self.first_called = 0.0
        """When its first call began, by a clock that runs only during the outer calls."""
        self.is_dropped = False
        """Whether it has gone back to plain eager calls, for good."""
        self._last_stats: Stats | None = None
        self._judge = Judge(is_wanted=not place.has_modelled_costs)
        self._is_on_trial = False

    def stats(self) -> Stats | None:
        """Return the part's counts; or None, if it has never been graphed."""
        runner = self.runner
        return runner.stats() if runner else self._last_stats

    def call_timed(
        self, clock: Callable[[], float], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make an eager call, and drop the part if no replay could be quicker."""
        start = clock()
        result = self.plain(*args, **kwargs)
        seconds = clock() - start
        self.seconds = min(seconds, self.seconds or seconds)
        if not self.place.has_modelled_costs:
            self.is_dropped = seconds < thresholds.LEAST_PART_SECONDS
        elif self.place.backend.semantics.is_distributed():  # ranks have to decide alike
            self.is_dropped = not children_of(self.module())
        return result

    def call_graphed(
        self, runner: PartRunner, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not (self._judge.holds_back() and (self._is_on_trial or self._begin_trial(runner))):
            return runner.call(args, kwargs)
        # Copies in and out cost the device's time, and so the trial waits for that.
        self._finished(lambda: None)
        result = self._judge.try_call(
            partial(self._finished, partial(runner.call, args, kwargs)),
            partial(self._finished, partial(self.plain, *args, **kwargs)),
        )
        if self._judge.verdict:
            self._drop(runner)
        return result

    def _begin_trial(self, runner: PartRunner) -> bool:
        """Begin to time the part against eager, and return whether that has begun.

        It has not if the part waits for a graph, or if its children have graphs.
        """
        stats = runner.stats()
        is_idle = runner.report.told and not any(each.graphs for each in stats.parts.values())
        self._is_on_trial = stats.replays > stats.eager_calls or bool(is_idle)
        if not self._is_on_trial:
            self._judge = Judge(is_wanted=True)
        self._judge.tolerance = thresholds.TOLERATED_FORWARD if stats.backward_replays else 1.0
        return self._is_on_trial

    def _finished(self, call: Callable[[], Any]) -> Any:
        result, (backend, device) = call(), self.place
        backend.device(device).synchronize(backend.stream_handle(device))
        return result

    def _drop(self, runner: PartRunner) -> None:
        log.info("%s goes back to eager: %s.", runner.report.name, _NO_GAIN)
        stats = runner.stats()
        reasons = {**stats.reasons, _NO_GAIN: 1}
        self._last_stats = replace(stats, graphs=0, bytes=0, reasons=reasons, parts={})
        self.runner, self.is_dropped = None, True

    def freeze(self) -> None:
        self._judge.is_wanted = self._judge.is_due = False
        if self.runner:
            self.runner.freeze()
        else:
            self.is_dropped = True
