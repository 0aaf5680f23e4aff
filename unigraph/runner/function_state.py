"""What one graphed function keeps between its calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from unigraph import config
from unigraph.capture import Pool
from unigraph.runner.autograd.backward import Child
from unigraph.runner.builder import Builder
from unigraph.runner.cache.admission import Admission
from unigraph.runner.cache.bypass import Bypass
from unigraph.runner.cache.entry import (
    CacheEntry,
    Ready,
)
from unigraph.runner.cache.judge import Judge
from unigraph.runner.cache.tiering import Tiering
from unigraph.runner.cache.timings import Timings
from unigraph.runner.guards.ground import Ground
from unigraph.runner.guards.guard_set import Usage
from unigraph.runner.guards.slot import Slot
from unigraph.runner.options import Options, Parameters
from unigraph.runner.parts.part import RunnerMaker
from unigraph.runner.parts.parts import Parts
from unigraph.runner.policy import Policy
from unigraph.runner.record.subject import arrays_in_reach
from unigraph.runner.replay import native
from unigraph.runner.request import Request
from unigraph.runner.signature.call import CallKey
from unigraph.runner.signature.keys import Keying
from unigraph.runner.sizes.router import Router
from unigraph.runner.sizes.steady_graph import BodyMaker
from unigraph.runner.state import gradients
from unigraph.runner.state.carrying import Carrying
from unigraph.runner.stats import Report


class FunctionState:
    """A function's options, graphs and policy, on which the dispatcher's other parts work."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        on_mismatch: Callable[[Any, Any], object] = lambda *_: None,
        seed: Usage | None = None,
        slots: Sequence[Slot] = (),
        forward: Policy | None = None,
    ) -> None:
        """A backward starts from the code that its forward pass ran, and the slots it rebinds."""
        self._forward = forward
        self.function, self.options = function, options
        self.parameters = Parameters(function, options)
        name = getattr(function, "__name__", None) or type(function).__name__
        self._extension, _ = native.load()
        self.fast_path = self._extension.FastPath() if self._extension else native.NoFastPath()
        self.report = Report(name, options.fallback, self.fast_path)
        self._on_mismatch = on_mismatch
        self._seed, self._slots = seed or Usage(), slots
        self._disabled = config.switch("UNIGRAPH_DISABLE", default=False)
        self._fast_path_lock, self._slots_lock = threading.RLock(), threading.RLock()
        self.clear()

    def clear(self) -> None:
        self.report.warnings.give()
        with self._fast_path_lock:
            self._carrying, self._judge = Carrying(), Judge(self.options.fallback != "raise")
            is_raising = self.options.fallback == "raise"
            replays = partial(getattr, self.fast_path, "replays")
            self.policy = self.options.new_policy(replays, self._forward)
            self._admission = Admission(self.policy, self.report, is_raising)
            # `verify` and a bucket's check run a call twice, which would double a host call.
            self.ground = Ground(makes_host_calls=not (self.options.verify or self.options.buckets))
            self._timings = Timings(self.policy)
            # A pool never shrinks, so a graph that is captured twice may come to exceed a bound.
            is_ruled_out = self._forward or self.options.max_bytes
            is_unasked = self.options.optimize is None and not is_ruled_out
            self._tiering = Tiering(self.fast_path, self.policy, is_unasked)
            finder = partial(arrays_in_reach, self.report.name, self.function, self.options)
            self.keying = Keying(self.options, self.parameters, finder)
            self.flatten = self.keying.flatten
            make_body = None if self._disabled else self._body_maker()
            self.router = Router(
                self.function, self.options, self.parameters, self.report, make_body
            )
            make_part = None if self._disabled else self._part_maker()
            self.parts = Parts(self.function, self.options, self.report, self.policy, make_part)
            self.report.warnings.may_wait = False
            self._start_over(gradients.Carried((), self._slots))

    def _start_over(self, carried: gradients.Carried) -> None:
        make_child = self._child_maker(carried.slots)
        self.builder = Builder(self.options, self.report, carried, self.keying.varying, make_child)
        self.report.parallel_bytes = 0
        self.frozen, self._bypass = False, Bypass()
        self.fast_path.launchers.clear()

    def _child_maker(self, slots: list[Slot]) -> Callable[[Pool, Usage, Any], Child]:
        """For what runs the backward of a forward pass."""
        raise NotImplementedError

    def _body_maker(self) -> BodyMaker | None:
        """Return what graphs a listing's steady lines; or None, if calls are not to be listed."""
        raise NotImplementedError

    def _part_maker(self) -> RunnerMaker | None:
        """Return what graphs a module's calls; or None, if eager calls are to have no parts."""
        raise NotImplementedError

    def _widen(self) -> bool:
        """Carry more with each call. Every key changes, so the graphs go."""
        with self._fast_path_lock:
            carried = (
                None
                if self.frozen
                else self._carrying.wider(self.builder.carried, self.builder.missing)
            )
            if carried is not None:
                self._start_over(carried)
            return carried is not None

    def _find(self, request: Request, builder: Builder, key: CallKey) -> CacheEntry | None:
        line = request.line = builder.cache.lines.get(key)
        entry = builder.cache.match(line, request.taken) if line else None
        if line:
            self._admission.note_known_signature()
            self.keying.varying.note_reuse()
        if line and entry:
            request.guards, state = entry.guards, entry.settled
            if isinstance(state, Ready) and (damage := state.executable.program.damage()):
                self.report.recapture(damage)
                builder.cache.transition(line, entry, state.warming)
        return entry
