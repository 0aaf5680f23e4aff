"""The one back-off: attempts that keep failing are made ever more seldom."""

from __future__ import annotations

from unigraph.runner.policy.thresholds import LONGEST_WAIT


class Backoff:
    """With 2 free failures, the waits after one to four failures are 0, 2, 4 and 8."""

    def __init__(self, free: int) -> None:
        self.failures, self._free = 0, free

    @property
    def wait(self) -> int:
        doublings = min(self.failures - self._free + 1, LONGEST_WAIT.bit_length() - 1)
        return 1 << doublings if doublings > 0 else 0

    def fail(self) -> None:
        self.failures += 1

    def succeed(self) -> None:
        """Take one failure back. A long wait returns to the shortest at once."""
        self.failures = max(min(self.failures - 1, self._free), 0)
