"""Which backend and device a call runs on."""

from __future__ import annotations

from typing import NamedTuple

from unigraph.backend import Backend
from unigraph.backend.selection import automatic_backend, named_backend
from unigraph.driver.api import driver_info
from unigraph.errors import BackendUnavailableError
from unigraph.runner.call import Call
from unigraph.runner.records import readable
from unigraph.runner.report import Blocker
from unigraph.runner.state import Snapshot

ONE_PLACE = "Keep one function's arrays on one backend and one device"


class Place(NamedTuple):
    backend: Backend
    device: int

    def __str__(self) -> str:
        return "the host" if self.is_host else f"{self.backend.name}:{self.device}"

    @property
    def is_host(self) -> bool:
        return self.backend.device(self.device).is_host


def place_of_arguments(call: Call) -> Place | None:
    places = {Place(each.backend, each.layout.device) for each in call.operands()}
    if len(places) > 1:
        hosts = " (host tensors)" if any(place.is_host for place in places) else ""
        found = " and ".join(sorted(map(str, places)))
        raise Blocker(f"its arguments are on several devices{hosts}: {found}", ONE_PLACE)
    return places.pop() if places else None


def place_of_state(state: Snapshot, given: str | Backend | None) -> Place:
    """For a call with no array among its arguments."""
    places = [Place(each.backend, each.backend.layout(each.array).device) for each in state.arrays]
    if places:
        return min(places, key=lambda place: place.is_host)
    backend = named_backend(given) or automatic_backend()[0]
    return Place(backend, backend.current_device())


def require_chosen(place: Place, given: str | Backend | None) -> None:
    """Rehearsal is slower than eager, so it happens only when it is asked for."""
    if given is None and not place.is_host:
        return
    named = named_backend(given)
    if named is place.backend or (named is None and not place.is_host):
        return
    if not place.is_host:
        raise Blocker(f"its arrays are on {place}, and not on backend={given!r}", ONE_PLACE)
    try:
        driver_info()
    except BackendUnavailableError as error:
        cause, remedy = f"there is no GPU. {error.reason}", error.remedy
    else:
        cause, remedy = "its arrays are host tensors", "Move them to the GPU"
    raise Blocker(cause, f"{remedy}; or, to rehearse on the host, choose the cpu backend by name")


def require_one_place(state: Snapshot, place: Place) -> None:
    """Work on another backend or device would run once, at the capture, and never again."""
    backend = place.backend
    for array in state.arrays:
        if array.backend is backend and backend.capabilities.watches_operators:
            continue  # each operator is checked as it runs
        found = Place(array.backend, array.backend.layout(array.array).device)
        if found != place and not found.is_host:
            raise Blocker(
                f"{readable(array.path)} is on {found}, and the call on {place}", ONE_PLACE
            )
