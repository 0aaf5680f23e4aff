"""Cells for the attributes of scripted modules, which C++ holds where no `__dict__` shows them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from unigraph.backend import Cell
from unigraph_torch import private


def attribute_cells(module: Any, path: str = "") -> Iterator[Cell]:
    """Yield a cell for each attribute of a `torch.ScriptModule`, and of its submodules."""
    for name, value in private.script_attributes(module):
        read = partial(module.getattr, name)
        is_converted = _comparable(value) is not value
        yield Cell(
            f"{path}.{name}",
            partial(_read_comparable, read),
            partial(_put_back, module, name, value),
            peek=None if is_converted else read,
        )
        if isinstance(value, torch.ScriptModule):
            yield from attribute_cells(value, f"{path}.{name}")


def _read_comparable(read: Any) -> object:
    return _comparable(read())


def _put_back(module: Any, name: str, value: Any, _: object) -> None:
    module.setattr(name, value)


def _comparable(value: Any) -> object:
    """Return a value in a form that two reads agree on. Each makes new containers and wrappers."""
    if isinstance(value, list | tuple | dict):
        return tuple(map(_comparable, value.items() if isinstance(value, dict) else value))
    if isinstance(value, torch.ScriptObject):
        return hash(value)
    if private.is_script_class(type(value)):
        return _comparable(vars(value))
    return value
