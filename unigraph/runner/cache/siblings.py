"""Finds another size, whose warm-up can stand in for that of a new size.

Once 20 tokens are warm, the first call with 30 runs as plain eager code, which sets the libraries
up. The second is captured with the guards and the findings of 20. A capture stays on known ground,
so it fails if this size needs other code. The call is then an ordinary warm-up.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from unigraph.capture.outcome import Value
from unigraph.runner.cache.cache import Cache
from unigraph.runner.cache.entry import CacheEntry, CacheLine, Ready, Warming
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.policy import Backoff, thresholds
from unigraph.runner.record.findings import Findings
from unigraph.runner.signature.call import Call, CallKey


class Sibling(NamedTuple):
    guards: GuardSet
    findings: Findings


class Siblings:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._backoff = Backoff(thresholds.FREE_FAILURES)
        self._run: dict[CallKey, None] = {}  # the new sizes that have had an eager call
        self._own_captures = 0  # since a sibling last failed

    def find(self, key: CallKey, call: Call) -> Sibling | None:
        """Return the nearest size whose guards hold, as the likeliest to have gone the same way."""
        if self._own_captures < self._backoff.wait:
            return None
        family, sizes = call.family(key), call.sizes()

        def distance(line: CacheLine) -> int:
            pairs = zip(line.sizes, sizes, strict=True)
            return sum((a != b) + 2 * ((a == 1) != (b == 1)) for a, b in pairs)

        entries = [each for each in self._cache.entries() if each[0].family == family]
        failed: set[GuardSet] = set()
        for line, entry in sorted(entries, key=lambda each: distance(each[0])):
            findings, guards = _findings_of(line, entry), entry.guards
            if guards not in failed and findings and _suits_any_size(findings):
                # Compiled code is not held to known ground, and no iterator could be put back.
                is_safe = not guards.usage.assumes_all and guards.caches is not None
                if is_safe and guards.check():
                    return Sibling(guards, findings)
                failed.add(guards)
        return None

    def has_run(self, key: CallKey) -> bool:
        return key in self._run

    def note_run(self, key: CallKey) -> None:
        self._run[key] = None
        if len(self._run) > 2 * thresholds.MOST_REMEMBERED:
            self._run = dict.fromkeys(list(self._run)[-thresholds.MOST_REMEMBERED :])

    def note_capture(self, is_shared: bool) -> None:
        if is_shared:
            self._backoff.succeed()
        self._own_captures += 1

    def note_failure(self) -> None:
        self._backoff.fail()
        self._own_captures = 0


def _findings_of(line: CacheLine, entry: CacheEntry) -> Findings | None:
    """Return the findings of an entry that has a graph, or that is due for its first."""
    match entry.settled:
        case Ready(warming=warming):
            return warming.findings
        case Warming(findings, calls, side_exit=None) if calls and not line.failures:
            return findings
    return None


def _suits_any_size(findings: Findings) -> bool:
    """Return whether nothing that the host has read or computed is tied to the call's sizes.

    Known ground does not cover an eager function of the user's, which no capture runs.
    """
    shapes = (shape for site in findings.host.outcomes for shape, _ in site.operands)
    results = (source for each in findings.breaks for source in each.outcome.sources)
    return (
        all(math.prod(each) == 1 for each in shapes)
        and all(each.is_method for each in findings.breaks)
        and all(type(each) is Value and each.value is None for each in results)
    )
