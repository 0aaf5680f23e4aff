"""Where fused kernels find the numbers that change from call to call."""

from __future__ import annotations

import numbers
from typing import Any

from unigraph.backend import Array, Backend, Device, Layout, Storage
from unigraph.backend.arena import Allocation
from unigraph.backend.operand import Operand
from unigraph.driver.cells import CELL_STRIDE, MOST_CELLS, CellWriter
from unigraph.runner.host.script import Frame


def is_whole(number: Any) -> bool:
    return isinstance(number, numbers.Integral)


class _Page:
    """Cells that one launch sets."""

    def __init__(self, device: Device) -> None:
        self.memory = Allocation(device, MOST_CELLS * CELL_STRIDE)
        self.registers: list[int] = []
        self.codes = ""


class _Cell:
    """An owner for each, so that each is a buffer, and layers share a kernel."""

    def __init__(self, memory: Allocation) -> None:
        self.memory = memory


def is_cell(storage: Storage) -> bool:
    return type(storage.owner) is _Cell


class NumberTable:
    """A cell holds one register of the frame, as a float64 or an int64. Kernels convert that.

    Each program has its own, and writes it in stream order, within its pool's fence.
    """

    def __init__(self, backend: Backend, device: Device) -> None:
        self._backend, self._device = backend, device
        self._cells: dict[int, Operand] = {}
        self._pages: dict[int, list[_Page]] = {}
        self._writers: dict[int, list[tuple[CellWriter, list[int]]]] = {}

    def __bool__(self) -> bool:
        return bool(self._cells)

    def cell(self, register: int, stage: int, example: Any) -> Operand:
        """For a register that is known once the script has run that stage."""
        if register not in self._cells:
            pages = self._pages.setdefault(stage, [])
            if not pages or len(pages[-1].registers) == MOST_CELLS:
                pages.append(_Page(self._device))
            page, dtype = pages[-1], "int64" if is_whole(example) else "float64"
            address = page.memory.address + CELL_STRIDE * len(page.registers)
            layout = Layout.row_major(address, (), dtype, self._device.index)
            storage = Storage(layout.extent, _Cell(page.memory))
            self._cells[register] = Operand.of(Array(self._backend, layout, storage))
            page.registers.append(register)
            page.codes += "q" if is_whole(example) else "d"
        return self._cells[register]

    def seal(self) -> None:
        """Once the capture has ended."""
        for stage, pages in self._pages.items():
            self._writers[stage] = [
                (CellWriter(self._device, each.memory.address, each.codes), each.registers)
                for each in pages
            ]

    def write(self, stage: int, frame: Frame, stream: int) -> None:
        for writer, registers in self._writers.get(stage, ()):
            writer.write([frame[register] for register in registers], stream)
