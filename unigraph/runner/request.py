"""One call on its way through the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable

from unigraph.runner.cache.admission import case_of
from unigraph.runner.cache.entry import CacheLine
from unigraph.runner.cache.paths import TakenPath
from unigraph.runner.fallback import Fallback
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.record.subject import Subject
from unigraph.runner.record.warmup import WarmUp
from unigraph.runner.replay.executable import Executable
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.signature.call import CallKey


class Request:
    """Its methods are the points at which a padded call differs from a plain one."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self.taken = TakenPath(arguments.leaves)
        self.may_bypass = True
        """Whether a plain call of the function is all that a fallback would amount to."""
        self.is_first = False
        """Whether it is known to be the first call of its size."""
        self.is_given_up = False
        """Whether it runs eagerly for a reason that will last, so that its parts get graphs."""
        self.was_offered = False
        """Whether the router has seen it."""
        self.line: CacheLine | None = None
        self.guards: GuardSet | None = None
        self.written: Collection[int] | None = None
        """The leaves that may have been written, if that is known."""

    def take_as(self, arguments: Arguments) -> None:
        """The same arguments, taken apart in another way."""
        self.arguments, self.taken.leaves = arguments, arguments.leaves

    def case(self, key: CallKey) -> Hashable:
        """Return what the policy knows the call by: its signature, and any path."""
        return case_of(key, self.taken.side_exit)

    def may_capture(self, subject: Subject, state: Callable[[], GuardSet]) -> bool:
        """Asked before each warm-up or capture."""
        return True

    def eager_arguments(self) -> Arguments:
        return self.arguments

    def review(self, warm_up: WarmUp) -> Fallback | bool:
        """Whether the warm-up counts towards a capture, or what it rules out."""
        return True

    def objection(self, executable: Executable) -> Fallback | None:
        return None
