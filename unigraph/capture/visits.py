"""The guests' part in one segment of a capture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from unigraph.backend import Recorded, Stream
from unigraph.backend.guests import GuestPool, Visit


class Visits:
    """Make it just before the leader begins its recording."""

    def __init__(self, pools: Sequence[GuestPool], stream: Stream) -> None:
        self._visits: list[Visit] = []
        self._open: list[Visit] = []
        try:
            for pool in pools:
                self._visits.append(pool.join(stream))
                self._open.append(self._visits[-1])
        except BaseException:
            self.discard()
            raise

    def allocated(self, storage: int) -> bool:
        return any(each.allocated(storage) for each in self._visits)

    def used(self) -> list[bool]:
        return [each.is_used for each in self._visits]

    def discard(self) -> None:
        while self._open:
            self._open.pop().discard()

    def leave(self, recorded: Recorded) -> Recorded:
        """Adds what the guests need to the leader's recording."""
        parts = [recorded]
        try:
            while self._open:
                parts.append(self._open.pop().leave(recorded.graph))
        finally:
            self.discard()
        if len(parts) == 1:
            return recorded
        hazards = [each.hazard for each in parts if each.hazard]
        return replace(
            recorded,
            release=partial(_call_all, [each.release for each in parts]),
            caveat=" ".join(each.caveat for each in parts if each.caveat) or None,
            hazard=partial(_first_cause, hazards) if hazards[1:] else next(iter(hazards), None),
        )


def _call_all(functions: Sequence[Callable[[], None]]) -> None:
    for each in functions:
        each()


def _first_cause(hazards: Sequence[Callable[[], str | None]]) -> str | None:
    return next(filter(None, (each() for each in hazards)), None)
