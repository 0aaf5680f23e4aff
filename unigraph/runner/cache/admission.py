"""Which calls are worth looking at. A warm-up costs many eager calls, and even a key costs some."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable, Iterable

from unigraph.runner.cache.entry import CacheLine, Warming
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.signature.arguments import REBOUND
from unigraph.runner.signature.call import Call, CallKey
from unigraph.trees import is_record

_NEW_NUMBERS = 3  # new keys in a row that differ only in numbers, before they are left alone
_NEW_KEYS = 12
_REPLAYS_TO_COME_AGAIN = 64
_BARRED_CALLS = 8
_FAULTY_CALLS = 3
_MOST_SEEN = 1024
_FALLBACKS_BEFORE_REST = 8
_RESTS = (2, 6, 16, 36, 78, 162)  # one less than primes, so that no cycle of calls hides in them

CHANGING_REMEDY = (
    "Pad sizes with buckets=, pass changing numbers as device arrays, reuse static arguments and "
    "objects, or raise max_graphs"
)


class Admission:
    """After a run of new keys or a wasted warm-up, a key has to come twice to be warmed up."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._seen: dict[int, None] = {}
        self._last: dict[str, object] | None = None
        self._causes: Counter[str] = Counter()
        self._run = self._run_of_numbers = 0
        self._failures: Counter[Hashable] = Counter()
        self._faults: Counter[Hashable] = Counter()
        self._barred: dict[Hashable, tuple[Fallback, int]] = {}
        self.causes: list[str] = []
        """How the latest new key differs from the one before."""

    def note_reuse(self) -> None:
        self._run = self._run_of_numbers = 0

    def note_failure(self, call: Call, fallback: Fallback) -> None:
        """After two objects of a class have failed, new ones are tried ever more seldom."""
        if kinds := _kinds_of_objects(call):
            self._failures[kinds] += 1
            if (failures := self._failures[kinds]) > 1:
                self._barred[kinds] = fallback, _BARRED_CALLS * 4 ** (failures - 2)

    def note_warm_up(self, call: Call, fault: Fallback | None) -> None:
        """Faults in a row count as failures too, since with a growing cache no key comes twice."""
        kinds = _kinds_of_objects(call)
        self._faults[kinds] = self._faults[kinds] + 1 if fault else 0
        if fault and self._faults[kinds] >= _FAULTY_CALLS:
            self.note_failure(call, fault)

    def refuses(
        self, key: CallKey, call: Call, untraced: dict[int, Fallback], is_wary: bool
    ) -> Fallback | None:
        """For a key that has no line. One that `may_pass` is too early to warn of.

        `untraced` says why some numbers are in the key, though they change.
        """
        classes = _kinds_of_objects(call)
        barred, calls = self._barred.pop(classes, (None, 0))
        if barred and calls:
            self._barred[classes] = barred, calls - 1
            return barred
        if hash(key) in self._seen:
            del self._seen[hash(key)]
            return None
        labels = call.arguments.labels()
        now = dict(zip(labels, call.tokens, strict=True))
        now["the framework's mode"] = key.modes
        last, self._last = self._last or now, now
        self.causes = [name for name in now | last if now.get(name) != last.get(name)]
        kinds = {_kind_of(now.get(name)) for name in self.causes}
        if not self._run:
            self._causes.clear()
        self._causes.update(self.causes)
        self._run += 1
        self._run_of_numbers = self._run_of_numbers + 1 if kinds and kinds <= {int, float} else 0
        is_run = self._run > _NEW_KEYS or self._run_of_numbers >= _NEW_NUMBERS
        if not (is_run or is_wary):
            return None
        self._seen[hash(key)] = None
        if len(self._seen) > _MOST_SEEN:
            del self._seen[next(iter(self._seen))]
        if not is_run:
            return Fallback(Code.LIMIT, "its signature has not come before", may_pass=True)
        # An integer may be a layer's index, and come round again.
        is_sure = self._run > self._limit or (float in kinds and self._run_of_numbers)
        cause = self._causes.most_common(1)[0][0] if self._causes else "the call"
        for number, why in untraced.items():
            if labels[number] in self.causes:
                reason = f"{labels[number]} keeps changing, and cannot be traced: {why.reason}"
                is_sure = is_sure or call.arguments.owners[number] == REBOUND
                return Fallback(Code.LIMIT, reason, why.remedy, why.where, may_pass=not is_sure)
        reason = f"{cause} keeps changing, so only calls that come again are captured"
        return Fallback(Code.LIMIT, reason, CHANGING_REMEDY, may_pass=not is_sure)


def has_wasted_warm_up(lines: Iterable[CacheLine], replays: int) -> bool:
    """Whether some key has not come again while others replayed, like a prompt's among tokens'."""
    old = (line for line in lines if replays - line.added_at >= _REPLAYS_TO_COME_AGAIN)
    return any(isinstance(each.settled, Warming) for line in old for each in line.entries[:1])


def _kinds_of_objects(call: Call) -> Hashable:
    """Those that may be made afresh for each call or request, as a cache is."""
    kinds = (type(call.arguments.leaves[number]) for number in call.objects)
    return frozenset(filter(is_record, kinds))


def _kind_of(token: object) -> object:
    return token[0] if type(token) is tuple and type(token[0]) is type else None


class Bypass:
    """While every call that misses the fast path falls back, most of those skip even the key."""

    def __init__(self) -> None:
        self.calls_left = 0
        self.reason = ""
        self._fallbacks = 0

    def after_fallback(self, fallback: Fallback, is_final: bool = False) -> None:
        """`is_final` if the call's key has been given up on."""
        self.reason = fallback.summary
        # Keys that change may settle, and that should be noticed soon.
        self._begin(1 if fallback.code is Code.LIMIT and not is_final else len(_RESTS) - 1)

    def for_good(self, fallback: Fallback) -> None:
        self.reason, self.calls_left = fallback.summary, sys.maxsize

    def after_replay(self) -> None:
        self.calls_left = self._fallbacks = 0

    def after_warm_up(self, is_promising: bool) -> None:
        """One that changes state makes a rest longer, but begins none."""
        if is_promising:
            self.calls_left = self._fallbacks = 0
        elif self._fallbacks >= _FALLBACKS_BEFORE_REST:
            self._begin(len(_RESTS) - 1)

    def _begin(self, longest: int) -> None:
        self._fallbacks += 1
        if (rests := self._fallbacks - _FALLBACKS_BEFORE_REST) >= 0:
            self.calls_left = _RESTS[min(rests, longest)]
