"""Turns a call's arguments into a `Call` and a placement, by what earlier calls have shown."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from unigraph import trees
from unigraph.backend import Backend, named_backend
from unigraph.backend.registry import find_owner
from unigraph.backend.wrappers import is_wrapper, unwrap
from unigraph.errors import BackendUnavailableError
from unigraph.runner.fallback import Code, Refusal, refusal
from unigraph.runner.options import Options, Parameters
from unigraph.runner.policy import thresholds
from unigraph.runner.signature import placement
from unigraph.runner.signature.arguments import Arguments
from unigraph.runner.signature.call import Call
from unigraph.runner.signature.numbers import Varying
from unigraph.runner.signature.placement import Placement
from unigraph.runner.signature.structures import Structures

ArrayFinder = Callable[[Call], list[tuple[Backend, Any]]]
"""Gives the arrays that a call can reach as state, each with its backend."""


class Keying:
    def __init__(
        self, options: Options, parameters: Parameters, arrays_in_reach: ArrayFinder
    ) -> None:
        self.varying, self.structures = Varying(options.static), Structures()
        self._options, self._parameters = options, parameters
        self._arrays_in_reach = arrays_in_reach
        self._home: Placement | None = None
        # A survey takes far longer than a call, so calls with new objects do not each get one.
        self._surveyed: deque[Placement] = deque(maxlen=thresholds.AGREEING_SURVEYS)
        if options.sharing and options.sharing.place:
            self._surveyed += [options.sharing.place] * thresholds.AGREEING_SURVEYS

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        names, static = self._parameters.names(len(args)), self._options.static
        named = zip((*names, *kwargs), (*args, *kwargs.values()), strict=True) if static else ()
        closed = {
            id(each)
            for name, each in named
            if name in static and (trees.is_record(type(each)) or is_wrapper(each))
        }
        arguments = Arguments(args, kwargs, names, self.structures.opened, closed)
        if arguments.wrappers and self._options.buckets:  # or their inner arrays would be padded
            return arguments.closing(map(id, arguments.wrappers))
        return arguments

    def placed(self, arguments: Arguments) -> tuple[Call, Placement]:
        call = Call(arguments, self._options.static, traced=self.varying.traced(arguments))
        given = self._options.backend
        if on_host := placement.host_arrays(call, given):
            uploading = call.with_traced(on_host)
            with suppress(Refusal, BackendUnavailableError):
                place = placement.of_arguments(uploading, given)
                place = place or self._place_of_state(uploading, True)
                is_host_array = place.backend.semantics.is_host_array
                if all(is_host_array(arguments.leaves[number]) for number in on_host):
                    return uploading, place
        return call, placement.of_arguments(call, given) or self._place_of_state(call)

    def note_new_key(self, call: Call) -> Arguments | None:
        """The arguments, if they should be keyed again since they are now taken otherwise."""
        arguments = call.arguments
        if not self._options.buckets and self.structures.note_new_key(call):
            return self.flatten(arguments.args, arguments.kwargs)
        return arguments if self.varying.note_new_key(call) else None

    def _place_of_state(self, call: Call, needs_arrays: bool = False) -> Placement:
        place = self._home or _place_of_objects(call) or (None if needs_arrays else self._usual())
        if place is None:
            arrays = self._arrays_in_reach(call)
            if needs_arrays and not arrays:
                raise refusal(Code.PLACEMENT, "it has no arrays of its own")
            place = placement.of_state(arrays, self._options.backend)
            self._home = None if call.objects else place
            self._surveyed.append(place)
        return place

    def _usual(self) -> Placement | None:
        """Return the placement that the latest surveys have found, if they agree."""
        found = self._surveyed.copy()
        return found[0] if len(found) == found.maxlen and len(set(found)) == 1 else None

    def forget_place(self) -> None:
        """Have the next calls surveyed, since one was not on the device that it was taken for."""
        self._surveyed.clear()


def _place_of_objects(call: Call) -> Placement | None:
    """Much quicker than a survey, which a new object at each call would need every time."""
    flattener = trees.Flattener(objects=True, unwrap=unwrap)
    flattener.add([call.arguments.leaves[number] for number in call.objects])
    arrays = [(owner, each) for each in flattener.leaves if (owner := find_owner(each))]
    with suppress(TypeError, RuntimeError):  # one has no plain layout
        place = placement.of_state(arrays, None) if arrays else None
        return (
            place if place and (named_backend(None) is place.backend or not place.is_host) else None
        )
    return None
