"""A slot is where Python keeps one value: an attribute, an item of a dict, or a closure's cell."""

from __future__ import annotations

from types import CellType
from typing import Any, NamedTuple

from unigraph.runner.guards import cells
from unigraph.runner.guards.guard import MISSING


class Slot(NamedTuple):
    holder: dict[Any, Any] | CellType
    key: Any
    path: str
    grows: bool = False

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, MISSING)
        return cells.closure("", self.holder).get()

    def set(self, value: Any) -> None:
        if not isinstance(self.holder, dict):
            cells.closure("", self.holder).set(value)  # type: ignore[misc]
        elif value is MISSING:
            del self.holder[self.key]
        else:
            dict.__setitem__(self.holder, self.key, value)

    def replace(self, old: Any, new: Any) -> bool:
        """Set it if it still holds `old`, and return whether it did.

        The usual cases make no call between the test and the store, so under the GIL no other
        thread comes between the two.
        """
        holder, key, is_filled = self.holder, self.key, old is not MISSING and new is not MISSING
        if old is new:
            return self.get() is old
        try:
            if is_filled and type(holder) is dict:
                if is_old := holder[key] is old:
                    holder[key] = new
            elif is_filled and type(holder) is CellType:
                if is_old := holder.cell_contents is old:
                    holder.cell_contents = new
            elif is_old := self.get() is old:
                self.set(new)
        except (KeyError, ValueError):  # it has been emptied
            return False
        return is_old
