"""The leaves of a capture's tape: a stand-in for each array that needs gradients.

The real ones have hooks that must run once a backward, and accumulators that are tied to the
caller's stream.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from unigraph.backend import Autograd, Backend
from unigraph.errors import UnsupportedError
from unigraph.runner.autograd.backward import Backward
from unigraph.runner.fallback import Code, Fallback, Refusal, refusal
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.guards.substitution import substituted
from unigraph.runner.signature.call import Call

_HOOK_METHODS = ("register_hook", "register_prehook")
_WHOLE_STEP = "Graph the whole training step, from zero_grad to the optimizer's step"


def with_grad_fn(
    backend: Backend, leaves: Collection[Any], older: Collection[int], spent: set[Hashable]
) -> tuple[list[Any], list[Any]]:
    """A result's new arrays that have a history: those still usable, and those used up."""
    autograd = backend.semantics.autograd
    live: dict[int, Any] = {}
    dead: dict[int, Any] = {}
    for leaf in leaves:
        if autograd and id(leaf) not in older and autograd.has_history(leaf):
            is_spent = spent and not spent.isdisjoint(autograd.history(leaf))
            (dead if is_spent else live)[id(leaf)] = leaf
    return list(live.values()), list(dead.values())


def _last_step(autograd: Autograd, array: Any) -> Hashable:
    return next(iter(autograd.history(array)), None)


class TapeLeaves:
    def __init__(
        self, backend: Backend, call: Call, leaves: list[Any], guards: GuardSet, is_taped: bool
    ) -> None:
        """Puts the stand-ins for copied arguments into `leaves`."""
        self._backend, self._call, self._guards = backend, call, guards
        autograd = backend.semantics.autograd
        self._tape = autograd.tape() if autograd and is_taped else None
        self._sources: list[tuple[Any, Any]] = []  # each with its argument's number, or its array
        self._pairs: dict[int, tuple[Any, Any]] = {}  # those that outlive the call, and theirs
        self._passed_hooks: list[Any] = []
        self.originals: dict[int, Any] = {}
        """By the stand-in's id, wherever the function gets to see that."""
        self._with_history: dict[int, Any] = {}  # copied arguments' stand-ins, by their numbers
        self._origins: list[tuple[Any, Hashable]] = []  # each stand-in with a history, and its step
        carried = call.arguments.gradient_leaves()
        self._buffers = {n: leaves[n] for n in call.copied if self._tape and n not in carried}
        self._given: list[Any] = []  # the stand-ins for copied arguments
        if not autograd:
            return
        lasting: list[tuple[Any, Any]] = []
        for number in call.differentiable:
            if number in call.copied:
                real = call.arguments.leaves[number]
                leaves[number] = self._stand_in(autograd, leaves[number], real, number)
                self._given.append(leaves[number])
                if autograd.has_history(real):
                    self._with_history[number] = leaves[number]
            else:
                lasting.append((leaves[number], number))
        lasting += ((each.array, each.array) for each in guards.arrays)
        for real, source in lasting if is_taped else ():
            if id(real) not in self._pairs and backend.semantics.requires_gradient(real):
                self._pairs[id(real)] = real, self._stand_in(autograd, real, real, source)

    def _stand_in(self, autograd: Autograd, memory: Any, real: Any, source: Any) -> Any:
        """Return an array of the real one's kind, whose gradient goes to a new leaf."""
        leaf = autograd.leaf(memory, real)
        self._sources.append((leaf, source))
        if not autograd.has_history(real):
            return leaf
        stand_in = autograd.with_history(leaf)
        self._origins.append((stand_in, _last_step(autograd, stand_in)))
        return stand_in

    @contextmanager
    def lent(self) -> Iterator[Callable[[Any], Any]]:
        """Records the tape. Gives what the function is to see in place of an array."""
        swaps: dict[int, Any] = {}
        with ExitStack() as stack:
            pairs, semantics = list(self._pairs.values()), self._backend.semantics
            hooked = [real for real, _ in pairs if semantics.has_hooks(real)]
            if pairs and (exchange := semantics.exchanged(pairs)):
                stack.enter_context(exchange)
            elif not self._guards.identities.isdisjoint(self._pairs):
                raise refusal(
                    Code.GRADIENTS,
                    "it tells its parameters apart by identity, and a profiler has hold of them",
                    "Profile without record_shapes, or capture before the profiler starts",
                )
            elif pairs:
                swaps = {id(real): leaf for real, leaf in pairs}
                self.originals |= {id(leaf): real for real, leaf in pairs}
                stack.enter_context(substituted(self._guards, swaps))
            if self._tape:
                lasting = (swaps.get(id(real), real) for real, _ in pairs)
                stack.enter_context(self._tape.recording([*self._given, *lasting]))
            stand_ins = [swaps.get(id(each), each) for each in hooked]
            self._passed_hooks = stack.enter_context(semantics.watch_backward(stand_ins))
            yield lambda array: swaps.get(id(array), array)

    def retained(self) -> list[int]:
        """The arguments whose stand-ins have been told to keep their gradients."""
        autograd, stand_ins = self._backend.semantics.autograd, self._with_history.items()
        return [n for n, each in stand_ins if autograd and autograd.retains_gradient(each)]

    def _require_followed(self) -> None:
        """Refuse a call that does to a stand-in what its replays would not do to the real array."""
        call, autograd = self._call, self._backend.semantics.autograd
        if not autograd:
            return
        is_pinned = any(number in call.pinned for number in call.differentiable)
        if is_pinned and "retain_grad" in self._guards.usage.names:
            reason = "it may retain the gradient of an argument that shares memory with its state"
            raise refusal(Code.GRADIENTS, reason, "Do that outside the function")
        if any(_last_step(autograd, each) != step for each, step in self._origins):
            reason = "it writes in place to an argument that needs gradients"
            raise refusal(Code.GRADIENTS, reason, "Write to a new array")

    def backward(
        self,
        made: list[Any],
        positions: Mapping[int, int],
        has_aliases: Callable[[list[int]], bool],
        spent: set[Hashable],
    ) -> Backward | None:
        """What differentiates the arrays that the call has `made`, if any of them needs it."""
        self._require_followed()
        leaves = [leaf for leaf, _ in self._sources]
        retaining = map(self._with_history.__getitem__, self.retained())
        if any(each.grad is not None for each in (*leaves, *retaining)):
            raise refusal(
                Code.GRADIENTS,
                "its backward reaches an argument that needs gradients",
                "Compute that argument inside the function, or detach it",
            )
        computed, names = [each for each, _ in self._origins], self._guards.usage.names
        hooks_nodes = computed and "grad_fn" in names and not names.isdisjoint(_HOOK_METHODS)
        if hooks_nodes or any(map(self._backend.semantics.has_hooks, (*leaves, *computed))):
            raise refusal(
                Code.GRADIENTS,
                "it puts a hook on an argument or a parameter",
                "Do that outside the function",
            )
        if self._passed_hooks:
            reason = (
                "it takes the gradient of a parameter that has a hook, and its results need more"
            )
            raise refusal(Code.GRADIENTS, reason, _WHOLE_STEP)
        outputs, _ = with_grad_fn(self._backend, made, (), spent)
        if not outputs:
            return None
        if not self._tape:
            reason = "its results need gradients in the capture alone"
            raise Refusal(Fallback(Code.UNFORESEEN, reason, "Make its calls alike", may_pass=True))
        places = [positions[id(output)] for output in outputs]
        if has_aliases(places):  # autograd would not know of a later write to one
            raise refusal(
                Code.GRADIENTS,
                "a result that needs gradients is a view of another, of an argument or of state",
                "Take the view outside the function",
            )
        try:
            used = self._tape.close(outputs, leaves, names)
        except UnsupportedError as error:
            raise refusal(Code.GRADIENTS, str(error), _WHOLE_STEP) from None
        in_place = [(each.array, number) for number, each in self._call.in_place.items()]
        in_place += ((each.array, each.array) for each in self._guards.arrays)
        return Backward(
            self._tape,
            inputs=[self._sources[number][1] for number in used],
            saved=[source for array, source in in_place if self._tape.saves(array)],
            copies={n: each for n, each in self._buffers.items() if self._tape.saves(each)},
            positions=places,
            objects=self._call.objects,
        )
