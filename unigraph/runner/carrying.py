"""What travels with a function's calls only grows, and not for ever."""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import partial

from unigraph.runner.autograd.gradients import Carried
from unigraph.runner.compiler import Compiler
from unigraph.runner.inputs.call import Call

_MOST_WIDENINGS = 16


class Carrying:
    def __init__(self) -> None:
        self._widenings = 0
        self._holders: set[int] | None = None
        self._deaths: list[weakref.ref[object]] = []
        self.is_stale = False
        """Whether an object has died, whose attributes the places keep alive."""

    def wider(self, compiler: Compiler) -> Carried | None:
        """With all that the compiler has found to be missing. Every key changes with it."""
        if self.is_stale:
            self.is_stale, self._holders, self._deaths = False, set(), []
            return Carried(compiler.carried.owners(), (), compiler.carried.diverts_all)
        if not compiler.is_too_narrow or self._widenings >= _MOST_WIDENINGS:
            return None
        self._widenings += 1
        carried = compiler.carried
        owners, places = [*carried.owners(), *compiler.wanted], [*carried.places, *compiler.rebound]
        return Carried(owners, places, carried.diverts_all or compiler.wants_methods)

    def may_add_places(self, call: Call) -> bool:
        """For one set of objects among the arguments, since each would add places of its own."""
        is_same = not call.objects or self._holders in (None, set(map(id, call.by_identity)))
        return is_same and self._widenings < _MOST_WIDENINGS

    def note_places(self, call: Call) -> None:
        if call.objects and self._holders is None:
            self._holders = set(map(id, call.by_identity))
            for each in call.by_identity:
                with suppress(TypeError):  # it has no weak references, and so is kept anyway
                    self._deaths.append(weakref.ref(each, partial(_note_death, weakref.ref(self))))


def _note_death(carrying: weakref.ref[Carrying], _: object) -> None:
    if alive := carrying():
        alive.is_stale = True
