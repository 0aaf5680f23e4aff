"""Work that would escape a capture: which calls may launch any, and what is said if they do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from unigraph.backend import GpuDevice
from unigraph.capture.failure import STRAY_REMEDY
from unigraph.driver import strays
from unigraph.driver.strays import Detector, Stray
from unigraph.runner.fallback import Code, Fallback, refusal
from unigraph.runner.guards.guard_set import GuardSet
from unigraph.runner.record.findings import Findings
from unigraph.runner.signature.placement import Placement

_BINDINGS = ("_", "ctypes", "cuda")  # they tell less than the package that uses them
_OWN_THREADS = {"jaxlib": "JAX"}  # they launch from threads that no check can tie to a call


def suspects(guards: GuardSet, findings: Findings | None) -> list[str]:
    """What might launch work without asking the framework for its current stream."""
    packages = sorted(guards.foreign, key=lambda name: (name.startswith(_BINDINGS), name))
    return [*packages, *["a custom operator"] * bool(findings and findings.uses_extensions)]


@contextmanager
def detector_for(
    place: Placement, suspected: list[str], is_seen: bool
) -> Iterator[Detector | None]:
    """A call that `is_seen` to run only the framework's operators needs none."""
    device = place.backend.device(place.device)
    if not isinstance(device, GpuDevice) or (is_seen and not suspected):
        yield None
        return
    for package in _OWN_THREADS.keys() & set(suspected):
        reason = f"it calls {_OWN_THREADS[package]}, whose streams cannot join a capture"
        raise refusal(Code.STRAY_WORK, reason, "Move that into a ug.eager function")
    with strays.detector(device) as detector:
        if isinstance(detector, str) and suspected:
            raise refusal(
                Code.STRAY_WORK,
                f"it calls {suspected[0]}, which may launch work outside the capture, and that "
                f"cannot be checked: other threads are running, and {detector}",
                "Capture before other threads or a profiler start, and see `unigraph doctor`",
            )
        yield None if isinstance(detector, str) else detector


def stray_fallback(stray: Stray, suspected: list[str]) -> Fallback:
    source = f", probably by {suspected[0]}" if suspected else ""
    return Fallback(
        Code.STRAY_WORK,
        f"{stray.what} is sent to {stray.stream}{source}, and would be left out of the graph",
        STRAY_REMEDY,
        may_pass=stray.may_be_set_up,
    )
