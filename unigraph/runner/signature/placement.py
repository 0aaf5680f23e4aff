"""Which backend and device a call runs on."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from unigraph.backend import Backend, CaptureStatus
from unigraph.backend.capture_lock import capture_lock
from unigraph.backend.guests import is_guest
from unigraph.backend.selection import automatic_backend, named_backend
from unigraph.driver.api import driver_info
from unigraph.errors import BackendUnavailableError
from unigraph.runner.fallback import Code, Fallback, refusal
from unigraph.runner.signature.arguments import CARRIED
from unigraph.runner.signature.call import Call

ONE_PLACE = "Keep one function's arrays on one device, and in one library besides PyTorch and CuPy"


class Placement(NamedTuple):
    backend: Backend
    device: int

    def __str__(self) -> str:
        return "the host" if self.is_host else f"{self.backend.name}:{self.device}"

    @property
    def has_modelled_costs(self) -> bool:
        """Whether the clock must not decide: in a rehearsal, and where ranks have to agree."""
        return self.is_host or self.backend.semantics.is_distributed()

    def admits(self, other: Placement) -> bool:
        """Whether a capture here records the other's work."""
        is_beside = other.device == self.device
        return other == self or (is_beside and is_guest(other.backend, self.backend, self.device))

    @property
    def is_host(self) -> bool:
        return self.backend.device(self.device).is_host


def of_arguments(call: Call, given: str | Backend | None) -> Placement | None:
    places = {Placement(each.backend, each.layout.device) for each in call.operands()}
    if leader := _leader_of(places, given):
        return leader
    if len(places) > 1:
        hosts = " (host tensors)" if any(place.is_host for place in places) else ""
        found = " and ".join(sorted(map(str, places)))
        raise refusal(
            Code.PLACEMENT, f"its arguments are on several devices{hosts}: {found}", ONE_PLACE
        )
    return places.pop() if places else None


def _leader_of(places: Collection[Placement], given: str | Backend | None) -> Placement | None:
    """A place that has all the others for guests: the chosen one, or one that sees operators."""
    if not places or (given is None and len(places) == 1):
        return None
    device = next(iter(places)).device
    if given is not None and not any(each.is_host for each in places):
        leaders = [Placement(named, device)] if (named := named_backend(given)) else []
    else:
        leaders = sorted(
            places, key=lambda e: (not e.backend.capabilities.watches_operators, str(e))
        )
    return next((one for one in leaders if all(map(one.admits, places))), None)


def of_state(arrays: Iterable[tuple[Backend, Any]], given: str | Backend | None) -> Placement:
    """For a call with no array among its arguments."""
    places = [Placement(backend, backend.layout(array).device) for backend, array in arrays]
    if leader := _leader_of({each for each in places if not each.is_host}, given):
        return leader
    if places:
        return min(places, key=lambda place: place.is_host)
    backend = named_backend(given) or automatic_backend()[0]
    return Placement(backend, backend.current_device())


def host_arrays(call: Call, given: str | Backend | None) -> list[int]:
    """The arguments that would be the function's to upload, if it worked on a GPU."""
    found = [
        number
        for number, (_, backend, layout) in call.copied.items()
        if backend.device(layout.device).is_host and call.arguments.owners[number] not in CARRIED
    ]
    named = named_backend(given) if found else None
    return [] if named and named.device(0).is_host else found


def require_chosen(place: Placement, given: str | Backend | None) -> None:
    """Rehearsal is slower than eager, so it happens only when it is asked for."""
    if given is None and not place.is_host:
        return
    named = named_backend(given)
    # By name, since the cpu backend has a second object for Paddle's tensors.
    is_chosen = named.name == place.backend.name if named else not place.is_host
    if is_chosen:
        return
    if not place.is_host:
        raise refusal(
            Code.PLACEMENT, f"its arrays are on {place}, and not on backend={given!r}", ONE_PLACE
        )
    try:
        driver_info()
    except BackendUnavailableError as error:
        cause, remedy = f"there is no GPU. {error.reason}", error.remedy
    else:
        cause, remedy = "its arrays are host tensors", "Move them to the GPU"
    raise refusal(
        Code.PLACEMENT,
        cause,
        f"{remedy}; or, to rehearse on the host, set UNIGRAPH_BACKEND=cpu",
    )


def misplaced(path: str, owner: Backend, array: Any, place: Placement) -> Fallback | None:
    """Work on another backend or device would run once, at the capture, and never again."""
    if owner is place.backend and owner.capabilities.watches_operators:
        return None  # each operator is checked as it runs
    found = Placement(owner, owner.layout(array).device)
    if found.is_host or place.admits(found):
        return None
    return Fallback(Code.PLACEMENT, f"{path} is on {found}, and the call on {place}", ONE_PLACE)


def own_stream(place: Placement | None) -> AbstractContextManager[object]:
    """Where threads share a stream, any other work would end up in a capture."""
    is_shared = place and not place.backend.capabilities.thread_streams
    return capture_lock if is_shared else nullcontext()


def must_inline(place: Placement) -> bool:
    """Whether a capture outside unigraph, or a tracer, has to see the function run."""
    backend = place.backend
    status = backend.device(place.device).capture_status(backend.stream_handle(place.device))
    return status is not CaptureStatus.NONE or backend.semantics.is_transformed()
