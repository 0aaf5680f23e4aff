"""A call to warm up or to capture."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from unigraph import trees
from unigraph.backend import Backend
from unigraph.location import is_library_file
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.guards.contexts import package_with_settings
from unigraph.runner.guards.ground import Ground
from unigraph.runner.guards.guard import readable
from unigraph.runner.guards.guard_set import GuardSet, Usage
from unigraph.runner.guards.recognition import known_containers, unlike_their_copies
from unigraph.runner.guards.reuse import Rewalk, can_reuse
from unigraph.runner.guards.walk import Roots, Walk
from unigraph.runner.options import Options
from unigraph.runner.signature import placement
from unigraph.runner.signature.call import Call
from unigraph.runner.signature.placement import Placement
from unigraph.runner.state.gradients import Carried


def roots_of(
    name: str,
    function: Callable[..., Any],
    call: Call,
    options: Options,
    carried: Carried,
) -> Roots:
    arguments = call.arguments
    numbers = [*call.objects, *call.in_place]
    numbers += (at for at, leaf in enumerate(arguments.leaves) if issubclass(type(leaf), enum.Enum))
    paths = arguments.paths() if numbers else []
    objects = [(paths[number], arguments.leaves[number]) for number in numbers]
    numeric = filter(package_with_settings, map(type, arguments.leaves))
    classes = dict.fromkeys((*trees.kinds_in(arguments.spec), *numeric))
    rebound: dict[int, set[Any]] = {}
    for each in carried.slots:
        rebound.setdefault(id(each.holder), set()).add(each.key)
    # `verify` could not check an eager method, and a bucket's state is not carried.
    diverts = 0 if options.verify or options.buckets else 1 + carried.diverts_all
    objects.append((name, function))
    return Roots(objects, classes, call.by_identity, options.split_ops, rebound, diverts)


def survey(roots: Roots, place: Placement | None) -> GuardSet:
    """All that a call could reach, for what has to be known before it has run."""
    backend, device = place or (None, 0)
    return Walk(roots, backend, device, Usage(opens_all=True, assumes_all=True)).finish()


def arrays_in_reach(
    name: str, function: Callable[..., Any], options: Options, call: Call
) -> list[tuple[Backend, Any]]:
    """Return the arrays of a call's state, for one whose arguments do not show its device."""
    roots = roots_of(name, function, call, options, Carried())
    return [(each.backend, each.array) for each in survey(roots, None).arrays]


class Subject(NamedTuple):
    function: Callable[..., Any]
    call: Call
    place: Placement
    roots: Roots
    options: Options
    carried: Carried
    ground: Ground

    def walk(self, seed: Usage) -> Walk:
        return self._begun(Walk(self.roots, *self.place, seed))

    def rewalk(self, guards: GuardSet) -> Walk:
        """Return a stand-in for a walk, if the guards can serve this call; or else a new walk."""
        if can_reuse(guards, self.roots):
            return self._begun(Rewalk(self.roots, *self.place, guards))
        return self.walk(guards.usage)

    def _begun(self, walk: Walk) -> Walk:
        for each in self.call.operands():
            walk.meet(each.backend.name)
        if self.carried.has_gradients:
            walk.read_gradients()
        walk.drain()
        return walk

    def objection(self, guards: GuardSet) -> Fallback | None:
        """What the state alone says against any capture."""
        noted = next(iter(guards.fallbacks), None)
        if noted and noted.code is not Code.EFFECT:  # such an effect is a guess, and so comes last
            return noted
        for slot in self.carried.slots:
            if slot.grows and type(held := slot.get()) is list and id(held) in guards.ids:
                reason = f"each call changes state: {slot.path} grew, and is also reached otherwise"
                return Fallback(Code.STATE, reason, "Add to it through one name")
        for each in guards.arrays:
            if found := placement.misplaced(each.path, each.backend, each.array, self.place):
                return replace(found, reason=readable(found.reason))
        for needs in guards.needs:
            if needs.never and self.place.backend.semantics.gradients_enabled():
                return Fallback(Code.GRADIENTS, needs.never, "Turn that off")
        return (self._raw_access(guards) if self.place.is_host else None) or noted

    def _raw_access(self, guards: GuardSet) -> Fallback | None:
        """On a host device, C code can use a recorded array's memory, which has no values yet."""
        # Around a compiler all code in reach is assumed to run, which takes in whole packages.
        entered = {code for code, _ in guards.entered}
        ran = (
            code
            for key, code in guards.usage.code.items()
            if key in entered or "-packages/" not in code.co_filename
        )
        names = {
            name for code in ran if not is_library_file(code.co_filename) for name in code.co_names
        }
        cause = self.place.backend.semantics.raw_access(names, guards.foreign)
        return Fallback(Code.HOST, cause, "Move that into a ug.eager function") if cause else None

    def missing_gradients(self, guards: GuardSet) -> list[Any]:
        """The arrays whose gradients the call uses, and does not yet carry."""
        reads = guards.usage.reads_gradients
        return self.carried.lacks(guards.gradient_owners) if reads else []

    def may_skip_warm_up(self, guards: GuardSet) -> bool:
        """Not if a capture might do what cannot be undone, or miss what only eager shows."""
        needs_gradients = (
            self.call.differentiable and self.place.backend.semantics.gradients_enabled()
        )
        call = self.call
        if unlike_their_copies(call, guards.usage.names) or known_containers(
            call.arguments, guards
        ):
            return False
        return not (
            guards.needs_warm_up or guards.foreign or needs_gradients or self.objection(guards)
        )
