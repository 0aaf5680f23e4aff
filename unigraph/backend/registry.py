"""Which backends exist, which can run here, and which one an array belongs to."""

from __future__ import annotations

import functools
import pkgutil
import threading
from typing import Any, NamedTuple

from unigraph import config
from unigraph.backend.array import Array
from unigraph.backend.contract import Backend
from unigraph.class_cache import per_class
from unigraph.config import Setting
from unigraph.errors import BackendUnavailableError

AUTO = "auto"


class Entry(NamedTuple):
    target: str  # "module:class"
    framework: str | None = None  # the module that its arrays come from
    install: str = "Install what it needs"
    compiler_fence: str | None = None  # "module:function"; see `keep_compilers_out`
    rehearsal: str | None = None  # "module:function": gives the owner of its host arrays, or None
    diverter: str | None = None  # "module:function": gives the `Diverter` of its modules, or None


BUILT_IN = {
    "torch": Entry(
        "unigraph_torch:TorchBackend",
        "torch",
        "Install it with: pip install torch",
        "unigraph_torch.dynamo:keep_out",
        diverter="unigraph_torch.diversion:diverter",
    ),
    "paddle": Entry(
        "unigraph_paddle:PaddleBackend",
        "paddle",
        "Install paddlepaddle-gpu as https://www.paddlepaddle.org.cn/en/install shows",
        rehearsal="unigraph_cpu.paddle_backend:rehearsal",
        diverter="unigraph_paddle.diversion:diverter",
    ),
    "cupy": Entry(
        "unigraph_cupy:CupyBackend",
        "cupy",
        "Install it with: pip install cupy-cuda13x (cupy-cuda12x for CUDA 12)",
    ),
    "cuda": Entry("unigraph_cuda:CudaBackend"),
    "cpu": Entry("unigraph_cpu:CpuBackend"),
}
_ALIASES = {
    "pytorch": "torch",
    "paddlepaddle": "paddle",
    "paddlepaddle-gpu": "paddle",
    "cuda-python": "cuda",
}

_loaded: dict[str, Backend] = {}
_failed: dict[str, tuple[str, str]] = {}
_loading = threading.RLock()


@functools.cache
def entries() -> dict[str, Entry]:
    from importlib.metadata import entry_points  # slow, and built-in names do not need it

    plugged = {point.name: Entry(point.value) for point in entry_points(group="unigraph.backends")}
    return BUILT_IN | {name: entry for name, entry in plugged.items() if name not in BUILT_IN}


@functools.lru_cache(maxsize=64)
def name_in(setting: Setting) -> str:
    """The backend, or `auto`, that a setting names."""
    try:
        return config.choose(setting, "backend", (*BUILT_IN, AUTO), _ALIASES)
    except config.UnknownNameError:
        pass
    return config.choose(setting, "backend", (*entries(), AUTO), _ALIASES)


def load(name: str) -> Backend:
    """The backend's one instance; `BackendUnavailableError` with the reason and the remedy."""
    if backend := _loaded.get(name):
        return backend
    with _loading:
        if name not in _loaded and name not in _failed:
            entry = BUILT_IN.get(name) or entries()[name]
            try:
                _loaded[name] = pkgutil.resolve_name(entry.target)()
            except BackendUnavailableError as error:
                _failed[name] = (error.reason, error.remedy)
            except ModuleNotFoundError as error:
                _failed[name] = (f"{error.name} is not installed", entry.install)
            except Exception as error:  # a broken framework may raise anything on import
                _failed[name] = (f"Loading it raised {error!r}", "Repair its installation")
    if name in _failed:
        raise BackendUnavailableError(*_failed[name])
    return _loaded[name]


def try_load(name: str) -> Backend | None:
    try:
        return load(name)
    except BackendUnavailableError:
        return None


def available_backends() -> list[str]:
    """The names of the backends that can run here. This imports their frameworks."""
    return [name for name in entries() if try_load(name)]


@per_class
def _built_in_candidates(kind: type) -> tuple[Backend, ...]:
    modules = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    names = [name for name, entry in BUILT_IN.items() if entry.framework in modules]
    found = list(map(try_load, [*names, "cpu"] if names else []))
    found += (pkgutil.resolve_name(each)() for name in names if (each := BUILT_IN[name].rehearsal))
    return tuple(filter(None, found))


def find_owner(value: Any) -> Backend | None:
    """The backend whose device array the value is, if any. It imports no framework."""
    kind: type = type(value)
    if issubclass(kind, Array):
        return value.backend  # type: ignore[no-any-return]
    for backend in _built_in_candidates(kind):
        if backend.owns(value):
            return backend
    for name, backend in tuple(_loaded.items()):
        if name not in BUILT_IN and backend.owns(value):
            return backend
    return None


def backend_of(array: object) -> Backend:
    """The backend that owns an array."""
    backend = find_owner(array)
    if backend is None:
        kind = type(array)
        why = _failed.get(kind.__module__.partition(".")[0])
        raise TypeError(
            f"This {kind.__module__}.{kind.__qualname__} is no usable backend's device array. "
            + ("{}. {}.".format(*why) if why else "Convert it with ug.asarray.")
        )
    return backend
