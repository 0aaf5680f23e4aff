"""Lets calls skip the dispatcher while none of them replays, since even a signature costs time."""

from __future__ import annotations

import sys

from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.policy.thresholds import BYPASSES, FALLBACKS_BEFORE_BYPASS


class Bypass:
    """After a run of fallbacks, ever more calls go straight to the function between two looks."""

    def __init__(self) -> None:
        self.calls_left = 0
        self.reason = ""
        self._fallbacks = 0

    def after_fallback(self, fallback: Fallback, is_final: bool = False) -> None:
        """`is_final` if the call's signature has been given up."""
        self.reason = fallback.summary
        # Signatures that change may settle, and that should be noticed soon.
        self._begin(1 if fallback.code is Code.LIMIT and not is_final else len(BYPASSES) - 1)

    def for_good(self, fallback: Fallback) -> None:
        self.reason, self.calls_left = fallback.summary, sys.maxsize

    def after_replay(self) -> None:
        self.calls_left = self._fallbacks = 0

    def after_warm_up(self, is_promising: bool) -> None:
        """End the bypass, or make it longer if the warm-up changed state. This begins none."""
        if is_promising:
            self.calls_left = self._fallbacks = 0
        elif self._fallbacks >= FALLBACKS_BEFORE_BYPASS:
            self._begin(len(BYPASSES) - 1)

    def _begin(self, longest: int) -> None:
        self._fallbacks += 1
        if (bypasses := self._fallbacks - FALLBACKS_BEFORE_BYPASS) >= 0:
            self.calls_left = BYPASSES[min(bypasses, longest)]
