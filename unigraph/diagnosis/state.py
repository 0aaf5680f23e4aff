"""What a snapshot says of frozen values, and of the lines that change state."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from unigraph.location import Location, is_library
from unigraph.runner.records import readable
from unigraph.runner.state import Snapshot
from unigraph.values import is_plain_type


def is_frozen(value: Any) -> bool:
    kind: type = type(value)
    return value is not None and is_plain_type(kind)


def frozen_values(state: Snapshot) -> dict[str, object]:
    """Those that the user's code names. Libraries' own settings are too many to list."""
    found = {each.cell.name: each.value for each in state.cells if " " not in each.cell.name}
    for each in state.contents:
        for at, item in enumerate(each.items):
            path = each.path_to(at) if is_frozen(item) else ""
            words = re.findall(r"[^\W\d]\w*", path)
            if words and (words[-1] in state.names or ("." not in path and not each.owner)):
                found[path] = item
    return {
        readable(path): value
        for path, value in found.items()
        if is_frozen(value) and "__" not in path
    }


def definition_of(function: Any) -> Location | None:
    inner = inspect.unwrap(getattr(function, "forward", function))
    code = getattr(inner, "__code__", None)
    is_users = code and not is_library(getattr(inner, "__module__", None))
    return Location(code.co_filename, code.co_firstlineno) if code and is_users else None


def line_changing(state: Snapshot, path: str) -> Location | None:
    """The line that assigns the path's last name; failing that, the first that mentions it."""
    functions = [each for each in state.ids.values() if type(each) is FunctionType]
    uses = [
        (not instruction.opname.startswith("STORE"), instruction.argval, Location(file, line))
        for function in functions
        if not is_library(function.__module__)
        for file, instruction in _instructions(function.__code__)
        if instruction.positions and (line := instruction.positions.lineno)
    ]
    for word in reversed(re.findall(r"[^\W\d]\w*", readable(path))):
        if found := [use for use in uses if isinstance(use[1], str) and use[1] == word]:
            return min(found, key=lambda use: use[0])[2]
    return None


def _instructions(code: CodeType) -> Iterator[tuple[str, dis.Instruction]]:
    yield from ((code.co_filename, each) for each in dis.get_instructions(code))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
