"""Sorts calls into families, whose members differ only in arrays' sizes and in numbers."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.slot import Slot
from unigraph.runner.options import Parameters
from unigraph.runner.policy import thresholds
from unigraph.runner.signature.placement import Placement
from unigraph.runner.sizes.lister import Survey
from unigraph.runner.sizes.matcher import Matcher, matcher_of
from unigraph.runner.sizes.routine import Routine
from unigraph.runner.sizes.sample import Parts, Sample
from unigraph.runner.state.gradients import Carried


class Surveyed(NamedTuple):
    """A path that has been run at one size, and has no routine yet."""

    survey: Survey | None
    """None if it has only been watched."""
    guards: GuardSet
    sizes: int | None


class Family:
    """Counts the sizes of calls that differ in nothing else, and holds their routines."""

    def __init__(self, objects: list[Any]) -> None:
        """`objects` keeps alive, or watches, those whose ids are in its key."""
        self.is_taken = False
        """Whether its calls go to routines, in place of a signature for each size."""
        self.wait = 0.0
        """How many more calls that no routine covers are to run eagerly, before one is made."""
        self.covered = 0
        """How many calls in a row the family's routines have covered."""
        self.failures = 0
        self.writes = False
        """Whether its calls write older arrays in place, which a graph of one size does faster."""
        self.routines: list[Routine] = []
        """One for each path, the latest to serve first."""
        self.surveyed: Surveyed | None = None
        self.sizes: Counter[int] = Counter()
        """How many calls each size has had."""
        self.owed: set[int] = set()
        """The sizes that came twice before `freeze()`, and so may still be captured."""
        self._left: set[int] = set()  # the sizes that the dispatcher serves
        self._holders: dict[int, weakref.ref[Any]] = {}  # an object that came with each size
        self.has_new_holders = False
        """Whether such an object has died, and one of other sizes has come in its place."""
        self.matchers: list[Matcher | None] = []
        """Empty until a matcher has been tried; then that matcher, or None."""
        self._new_in_a_row, self._waste, self._objects = 0, 0, objects

    def note_sizes(self, sizes: int) -> None:
        self._new_in_a_row = 0 if sizes in self.sizes else self._new_in_a_row + 1
        if sizes in self.sizes or len(self.sizes) < thresholds.MOST_SIZES:
            self.sizes[sizes] += 1

    def note_holder(self, sample: Sample) -> None:
        """Note whether an object has replaced one of other sizes, as a new prompt's cache does."""
        records = [each for each in sample.arguments.records() if type(each).__weakrefoffset__]
        if records:
            others = (each for sizes, each in self._holders.items() if sizes != sample.sizes)
            self.has_new_holders |= any(each() is None for each in others)
            if sample.sizes in self.sizes:
                self._holders[sample.sizes] = weakref.ref(records[0])

    def take(self, grows: bool, latest: int) -> None:
        """Send the family's calls to routines, except sizes that the dispatcher may have captured.

        `latest` has the sizes of the call that is being made.
        """
        self.is_taken, self.wait = True, thresholds.CALLS_BEFORE_LISTING * grows
        if not (grows or self.writes):
            self._left = {sizes for sizes, calls in self.sizes.items() if calls > 1}
        self.sizes.subtract([latest])  # this call is about to be counted again

    def leaves_to_dispatcher(self, sample: Sample) -> bool:
        """Count a call. Return whether its size is better off with a native launcher."""
        self.note_sizes(sizes := sample.sizes)
        if self.has_new_holders:
            return self.sizes[sizes] > thresholds.WRITING_REPLAYS_BEFORE_PROMOTION
        is_common = sizes in self._left or self.sizes[sizes] > thresholds.REPLAYS_BEFORE_PROMOTION
        return is_common and not (sample.slots or sample.arguments.records())

    def keeps_changing(self, has_position: bool) -> bool:
        """Return whether to list it. `has_position` if it writes, and a number can't be traced."""
        if has_position:
            return self._new_in_a_row >= thresholds.NEW_NUMBERS
        if self.writes:
            return self.has_new_holders
        is_run = self._new_in_a_row >= thresholds.SIZES_IN_A_ROW
        return is_run or len(self.sizes) >= thresholds.SIZES_IN_ALL

    @property
    def is_given_up(self) -> bool:
        return self.failures >= thresholds.MOST_FAILURES

    def note_run(self, has_replayed: bool, is_vain: bool) -> None:
        """Give the family up once its routines do work in vain too often, as after a late check."""
        self._waste = max(self._waste + is_vain * thresholds.REPLAYS_A_VAIN_CALL - has_replayed, 0)
        if self._waste > thresholds.MOST_VAIN_CALLS * thresholds.REPLAYS_A_VAIN_CALL:
            self.failures, self.routines = thresholds.MOST_FAILURES, []

    def note_miss(self) -> bool:
        """Count a call that no routine covers, and return whether another routine is due.

        A rare miss counts for little, since a listing costs as much as a hundred eager calls.
        """
        is_rare = self.covered >= thresholds.CALLS_BETWEEN_RARE_MISSES and self.wait > 0
        self.wait -= thresholds.WEIGHT_OF_A_RARE_MISS if is_rare else 1
        self.covered = 0
        return self.wait <= -1

    def prefer(self, routine: Routine) -> None:
        """Try a routine first from now on; but after narrower ones, which have their own graphs."""
        others = [each for each in self.routines if each is not routine]
        latest = [routine, *others[: thresholds.MOST_ROUTINES - 1]]
        self.routines = sorted(latest, key=lambda each: 0 if each.is_steady else each.changes)

    def drop(self, routine: Routine) -> None:
        self.routines = [each for each in self.routines if each is not routine]


class Families:
    """One function's families, and how its calls are taken apart to find them."""

    def __init__(self, place: Placement, parameters: Parameters) -> None:
        self.place, self._parameters, self._semantics = place, parameters, place.backend.semantics
        self.grows = False
        """Whether a call has been seen to replace an array of its state with a larger one."""
        self.counts_numbers = False
        """Whether numbers count as sizes, as the position does at which a call writes its cache."""
        self.slots: list[Slot] = []
        """The growing state that is not among its arguments."""
        self._families: dict[Hashable, Family] = {}
        self._latest: tuple[Family, Matcher, Hashable] | None = None  # with its modes

    def sample(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sample:
        names = self._parameters.names(len(args))
        return Sample(args, kwargs, names, self.slots, self._semantics, self.counts_numbers)

    def routines(self) -> list[Routine]:
        return [each for family in list(self._families.values()) for each in family.routines]

    def are_in_use(self) -> bool:
        taken = (each for each in list(self._families.values()) if each.is_taken)
        return any(each.routines or not each.is_given_up for each in taken)

    def freeze(self) -> None:
        for each in list(self._families.values()):
            each.owed = {sizes for sizes, calls in each.sizes.items() if calls > 1}

    def find(self, sample: Sample) -> Family | None:
        family = self._families.get(sample.key)
        return family if family and family.is_taken else None

    def has_settled(self, family: Family, sample: Sample) -> bool:
        """Return whether a call has sizes that would show nothing new, and suits a plain graph.

        Prompts of one length skip the survey, which could only find a slot that grows. None is
        expected if the call is given a cache, and another family is listed without any slot.
        """
        if family.surveyed:
            return family.surveyed.sizes == sample.sizes
        is_constant = len(family.sizes) == 1 and family.sizes[sample.sizes] > 1
        is_due = is_constant and family.wait <= 0 and sample.parts.containers
        return bool(is_due and not self.slots and self.routines())

    def add(self, sample: Sample) -> Family:
        """Return a sample's family, which may be new."""
        if family := self._families.get(sample.key):
            return family
        forget = partial(_forget, weakref.ref(self), sample.key)
        weakly = (
            weakref.ref(e, forget) if type(e).__weakrefoffset__ else e for e in sample.objects
        )
        family, known = Family(list(weakly)), list(self._families.items())
        if len(known) >= thresholds.MOST_FAMILIES:
            self.forget(min(known, key=lambda each: bool(each[1].routines))[0])
        self._families[sample.key] = family
        return family

    def forget(self, key: Hashable) -> None:
        self._latest = None
        self._families.pop(key, None)

    def match_latest(self, args: Any, kwargs: dict[str, Any]) -> tuple[Family, Parts] | None:
        """Return the family that has last replayed, if a call is of it, and the call's parts."""
        family, match, modes = self._latest or (None, None, None)
        if not (family and match and (parts := match(args, kwargs))):
            return None
        return (family, parts) if self._semantics.modes() == modes else None

    def note_replay(self, family: Family, routine: Routine, sample: Sample) -> None:
        family.prefer(routine)
        self._latest = None
        # A matcher's calls are not counted by size, which a promotion needs.
        if all(each.is_steady for each in family.routines) and not family.has_new_holders:
            family.matchers = family.matchers or [matcher_of(sample, self.place.backend)]
            if match := family.matchers[0]:
                self._latest = family, match, self._semantics.modes()

    def add_routine(self, family: Family, routine: Routine) -> None:
        family.prefer(routine)
        family.wait, self._latest = thresholds.MISSES_BEFORE_LISTING, None

    def carry(self, slots: list[Slot], guards: GuardSet) -> None:
        """Pass more growing state with each call, and no longer what `guards` do not reach.

        Every key changes, so the routines go.
        """
        reached = {id(each.namespace) for each in guards.namespaces} | guards.ids.keys()
        kept = [e for e in self.slots if id(e.holder) in reached or not isinstance(e.holder, dict)]
        self.slots, self.grows = Carried((), [*kept, *slots]).slots, True
        self._families, self._latest = {}, None


def _forget(families: weakref.ref[Families], key: Hashable, _: object) -> None:
    if alive := families():
        alive.forget(key)
