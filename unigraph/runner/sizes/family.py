"""What is known of the calls that differ only in their arrays' sizes and in numbers."""

from __future__ import annotations

from collections import Counter
from typing import Any

from unigraph.runner.policy import thresholds
from unigraph.runner.sizes.lister import Survey
from unigraph.runner.sizes.routine import Routine


class Family:
    def __init__(self, watchers: list[Any]) -> None:
        self.calls = self.failures = 0
        self.is_taken = False
        """Whether its calls go to routines, in place of a signature for each size."""
        self.routines: list[Routine] = []
        """One for each path, the latest to serve first."""
        self.surveyed: tuple[Survey, Any, int] | None = None
        """The survey of a path that has no routine yet, with its guards and its sizes."""
        self.sizes: Counter[int] = Counter()
        """How many calls each size has had."""
        self._new_in_a_row = 0
        self._watchers = watchers  # of the objects whose ids are in its key

    def note_sizes(self, sizes: int) -> None:
        self._new_in_a_row = 0 if sizes in self.sizes else self._new_in_a_row + 1
        if sizes in self.sizes or len(self.sizes) < thresholds.MOST_LINES:
            self.sizes[sizes] += 1

    @property
    def keeps_changing(self) -> bool:
        is_run = self._new_in_a_row >= thresholds.SIZES_IN_A_ROW
        return is_run or len(self.sizes) >= thresholds.SIZES_IN_ALL

    @property
    def is_given_up(self) -> bool:
        return self.failures >= thresholds.MOST_FAILURES

    def prefer(self, routine: Routine) -> None:
        others = [each for each in self.routines if each is not routine]
        self.routines = [routine, *others[: thresholds.MOST_ROUTINES - 1]]

    def drop(self, routine: Routine) -> None:
        self.routines = [each for each in self.routines if each is not routine]
