"""Settings from the environment and from `unigraph.toml` or `pyproject.toml`."""

from __future__ import annotations

import codecs
import difflib
import functools
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from unigraph.errors import ConfigError

MODES = ("global", "thread_local", "relaxed")  # in the order of CUDA's enum
DEFAULT_MODE = "thread_local"
_SWITCH = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}
_KEYS = ("backend", "mode")


class Setting(NamedTuple):
    """A value as it was written, and where: for messages and for `doctor`."""

    value: str
    source: str


class UnknownNameError(ConfigError, ValueError):
    """A misspelt name, which is a bad argument as well when a call gave it."""


def _normal(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip("'\"").strip().lower())


def nearest(written: str, names: Collection[str]) -> str:
    """A sentence that suggests the closest name, or nothing."""
    found = difflib.get_close_matches(written, names, n=1, cutoff=0.5)
    return f" Did you mean {found[0]!r}?" if found else ""


def choose(
    setting: Setting, what: str, names: Collection[str], aliases: Mapping[str, str] | None = None
) -> str:
    """The name that a setting means, whatever its case and spacing."""
    meanings = {_normal(alias): name for alias, name in (aliases or {}).items()}
    meanings |= {_normal(name): name for name in names}
    written = _normal(setting.value)
    if written in meanings:
        return meanings[written]
    hint = nearest(written, meanings)
    raise UnknownNameError(
        f"Unknown {what} {setting.value!r} in {setting.source}.{hint} "
        f"Use one of: {', '.join(names)}."
    )


def from_environment(variable: str) -> Setting | None:
    value = os.environ.get(variable)
    return Setting(value, variable) if value and _normal(value) else None


def switch(variable: str, default: bool) -> bool:
    setting = from_environment(variable)
    return default if setting is None else choose(setting, "value", ("0", "1"), _SWITCH) == "1"


def from_file(key: str) -> Setting | None:
    """A key of the nearest config file. Each working directory's is read once."""
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        return None
    return _nearest_settings(folder).get(key)


def capture_mode(given: str | None = None) -> str:
    """The mode that a call gave, checked; else the configured one."""
    if given is None:
        setting = from_file("mode")
        return choose(setting, "mode", MODES) if setting else DEFAULT_MODE
    if given not in MODES:
        raise ValueError(f"Unknown capture mode {given!r}. Use one of: {', '.join(MODES)}.")
    return given


@functools.lru_cache(maxsize=16)
def _nearest_settings(start: str) -> dict[str, Setting]:
    for folder in (Path(start), *Path(start).parents):
        for name, read in (("unigraph.toml", _own_table), ("pyproject.toml", _project_table)):
            path = folder / name
            if os.path.isfile(path) and (table := read(path)) is not None:
                return _settings(table, path)
    return {}


def _own_table(path: Path) -> Any:
    document = _parse(_read(path), path)
    # People paste the table from pyproject.toml with its header.
    for header in ("tool", "unigraph"):
        if [_normal(key) for key in document] == [header]:
            (inner,) = document.values()
            document = inner if isinstance(inner, dict) else document
    return document


def _project_table(path: Path) -> Any:
    text = _read(path)
    try:
        tools = _parse(text, path).get("tool")
    except ConfigError:
        if "unigraph" in text.lower():
            raise
        return None  # broken, but no concern of ours
    tables = {_normal(name): tools[name] for name in tools} if isinstance(tools, dict) else {}
    if "unigraph" in tables:
        return tables["unigraph"]
    for name in difflib.get_close_matches("unigraph", tables, cutoff=0.85):
        raise ConfigError(f"Unknown table [tool.{name}] in {path}. Did you mean [tool.unigraph]?")
    return None


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Every valid name is ASCII, so a stray byte is either in a comment or reported as a typo.
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return re.sub(r"\r\n?", "\n", text)


def _parse(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(
            f'{path} is not valid TOML: {error}. Write each setting as in: backend = "torch"'
        ) from None


def _settings(table: Any, path: Path) -> dict[str, Setting]:
    if not isinstance(table, dict):
        raise ConfigError(f"tool.unigraph in {path} is not a table. Write it as [tool.unigraph].")
    settings: dict[str, Setting] = {}
    for written, value in table.items():
        key = choose(Setting(written, str(path)), "key", _KEYS)
        if not isinstance(value, str):
            raise ConfigError(f"{key} in {path} is {value!r}, not a name. Give one, in quotes.")
        if key in settings:
            raise ConfigError(f"{key} is set twice in {path}. Keep one.")
        if _normal(value):
            settings[key] = Setting(value, str(path))
    return settings
