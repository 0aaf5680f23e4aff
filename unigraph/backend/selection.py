"""Chooses the backend: by argument, block, call, environment, file, and at last by itself."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from unigraph import config
from unigraph.backend import registry
from unigraph.backend.contract import Backend
from unigraph.backend.registry import AUTO, BUILT_IN
from unigraph.config import Setting
from unigraph.driver.api import bindings_imported_by_user, driver_info
from unigraph.errors import BackendUnavailableError
from unigraph.location import warn

_FRAMEWORKS = [name for name, entry in BUILT_IN.items() if entry.framework]

_in_block: ContextVar[Setting | None] = ContextVar("unigraph_backend", default=None)
_for_process: Setting | None = None
_announced = False


def _given(backend: str | Backend, source: str) -> Setting:
    name = backend.name if isinstance(backend, Backend) else backend
    if not isinstance(name, str):
        raise TypeError(f"{backend!r} in {source} is not a backend. Give a name, such as 'torch'.")
    return Setting(name, source)


def setting_in_force() -> Setting:
    return (
        _in_block.get()
        or _for_process
        or config.from_environment("UNIGRAPH_BACKEND")
        or config.from_file("backend")
        or Setting(AUTO, "the default")
    )


def _load(setting: Setting) -> Backend | None:
    name = registry.name_in(setting)
    try:
        return None if name == AUTO else registry.load(name)
    except BackendUnavailableError as error:
        raise BackendUnavailableError(
            f"The {name} backend, chosen by {setting.source}, cannot run here. {error.reason}",
            error.remedy or "Choose another backend",
        ) from None


def named_backend(given: str | Backend | None = None) -> Backend | None:
    """The backend that an argument or a setting names, or None where that leaves it to `auto`."""
    if isinstance(given, Backend):
        return given
    return _load(setting_in_force() if given is None else _given(given, "the backend argument"))


@functools.cache
def automatic_backend() -> tuple[Backend, str | None]:
    """The choice, and what the user should hear of it. It holds whatever is imported later."""
    imported = [name for name in _FRAMEWORKS if sys.modules.get(name)]
    if not imported and bindings_imported_by_user():
        imported = ["cuda"]
    try:
        driver_info()
    except BackendUnavailableError as error:
        return registry.load("cpu"), (
            f"No GPU is usable, so unigraph rehearses on the cpu backend, which gives no speed. "
            f"{error} Or set UNIGRAPH_BACKEND=cpu to say that this is meant."
        )
    usable = [backend for name in imported if (backend := registry.try_load(name))]
    if len(usable) > 1:
        return usable[0], (
            f"Several frameworks are imported ({', '.join(each.name for each in usable)}), and "
            f"unigraph took {usable[0].name}. Choose with ug.set_backend or UNIGRAPH_BACKEND."
        )
    first = next(filter(None, usable or map(registry.try_load, _FRAMEWORKS)), None)
    return first or registry.load("cuda"), None


def get_backend(name: str | Backend | None = None) -> Backend:
    """The backend in force, or the one named."""
    global _announced
    if backend := named_backend(name):
        return backend
    backend, remark = automatic_backend()
    if remark and not _announced:
        _announced = True
        warn(remark)
    return backend


def set_backend(name: str | Backend | None) -> None:
    """Choose the backend for the process. None hands the choice back to the configuration."""
    global _for_process
    setting = None if name is None else _given(name, "set_backend")
    if setting:
        _load(setting)
    _for_process = setting


@contextmanager
def use_backend(name: str | Backend) -> Iterator[None]:
    """Choose the backend for this thread or task, within a block."""
    setting = _given(name, "use_backend")
    _load(setting)
    token = _in_block.set(setting)
    try:
        yield
    finally:
        _in_block.reset(token)
