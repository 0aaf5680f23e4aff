"""What an optimization that nobody has asked for may cost."""

from __future__ import annotations

import time
from dataclasses import dataclass

from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.policy import thresholds
from unigraph.runner.replay.executable import Executable


class OutOfTime(Exception):
    """An optimization has used its allowance. Its kernels and proofs are cached for the next."""


@dataclass
class Allowance:
    """The limits of one optimization, and what it reports back."""

    deadline: float
    """When the optimization has to stop, by `time.perf_counter`."""
    nbytes: int
    """The device memory that a trial's copies may take, and then parallel branches."""
    is_exceeded: bool = False
    has_timed_streams: bool = False

    def check(self) -> None:
        """Raise `OutOfTime` if the deadline has passed. It is called between pieces of work."""
        if time.perf_counter() > self.deadline:
            self.is_exceeded = True
            raise OutOfTime


def spare_bytes(executable: Executable, guards: GuardSet) -> int:
    """Return how much more memory than now a graph's optimization may take."""
    in_use = executable.pool.reserved_bytes + guards.memory.nbytes
    return max(int(thresholds.OPTIMIZING_MEMORY_SHARE * in_use), thresholds.OPTIMIZING_BYTES)


def may_be_tried(executable: Executable, guards: GuardSet) -> bool:
    """Return whether a graph might be replayed on trial, with no effect and in its spare bytes."""
    if executable.may_write_unseen or executable.has_eager_calls or executable.uses_collectives:
        return False
    results = executable.outputs.copies.values() if executable.outputs else ()
    copied = executable.written.nbytes + executable.bytes_copied_back
    copied += sum(each.nbytes for each in results)
    return not executable.backward and copied <= spare_bytes(executable, guards)
