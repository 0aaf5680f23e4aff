"""PyTorch's settings that change what a call does, and so belong in its key."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable
from functools import partial

import torch

from unigraph_torch import private, private_switches

Getter = Callable[[], object]

# Names by which a function's own code may ask for a switch.
_ASKS = re.compile(
    "backends|cudnn|sdp|tf32|precision|blas|linalg|determin|fastpath|flash|tunable|autocast|mkldnn"
)


class Switches:
    def __init__(self, device_type: str) -> None:
        self._local: tuple[Getter, ...] = (
            torch.is_grad_enabled,
            torch.is_inference_mode_enabled,
            partial(torch.is_autocast_enabled, device_type),
            partial(torch.get_autocast_dtype, device_type),
        )
        self._general: tuple[Getter, ...] = (
            torch.get_default_dtype,
            torch.is_anomaly_enabled,
            *private_switches.MODE_GETTERS,
        )
        other = "cuda" if device_type == "cpu" else "cpu"
        self._libraries = (
            *private_switches.library_getters(None),
            *private_switches.library_getters(device_type),
        )
        self._elsewhere: tuple[Getter, ...] = (
            *private_switches.library_getters(other),
            partial(torch.is_autocast_enabled, other),
            partial(torch.get_autocast_dtype, other),
        )
        self._details: dict[Getter, tuple[Getter, ...]] = {
            torch.is_anomaly_enabled: (torch.is_anomaly_check_nan_enabled,),
            private_switches.is_deterministic: private_switches.DETERMINISM_DETAILS,
        }
        """Each group matters only while the switch that it is filed under is on."""
        self._fixed = (*self._general, *self._libraries, *self._elsewhere)

    def local(self) -> Hashable:
        return tuple([get() for get in self._local])

    def fixed(self) -> Hashable:
        return tuple([get() for get in (*self._fixed, *self._live_details())])

    def key(self) -> Hashable:
        return (
            self.local(),
            self.fixed(),
            private.saved_tensor_hooks() is not None,
            torch.is_autocast_cache_enabled(),
            private_switches.function_modes(),
        )

    def probes(self, uses_libraries: bool, names: Collection[str]) -> list[Getter]:
        """As few as tell, from the present settings, that the key has changed for one graph."""
        probes = [
            *self._local,
            *self._general,
            *self._live_details(),
            private_switches.function_mode_count,
        ]
        if private_switches.function_mode_count():
            probes.append(private_switches.function_modes)
        if torch.is_grad_enabled():
            probes.append(private.saved_tensor_hooks)
        asks = any(map(_ASKS.search, names))
        if uses_libraries or asks:
            probes += (*self._libraries, torch.is_autocast_cache_enabled)
        return [*probes, *self._elsewhere] if asks else probes

    def _live_details(self) -> list[Getter]:
        return [get for is_on, getters in self._details.items() if is_on() for get in getters]
