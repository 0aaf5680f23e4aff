"""Checks a request to replace a graph's input pointers, and keeps the new arrays alive."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from unigraph.backend import Extent, Layout, Move, Storage
from unigraph.capture.ops import Kind, Value
from unigraph.capture.program import Program
from unigraph.driver.api import is_device_pointer
from unigraph.driver.pointers import refuse


class _Operand(NamedTuple):
    address: int
    layout: Layout | None = None
    storage: Storage | None = None


def replace_pointers(program: Program, old: Any, new: Any) -> None:
    olds, news = _operands(program, old), _operands(program, new)
    if len(olds) != len(news):
        raise ValueError(f"Got {len(olds)} old pointers and {len(news)} new. Pair them up.")
    moves = [_move(program, *pair) for pair in zip(olds, news, strict=True)]
    for one, other in itertools.combinations(moves, 2):
        if one.old.overlaps(other.old):
            raise ValueError("Two of the old pointers overlap. Name each array once.")
    if not moves:
        return
    (segment,) = program.segments
    with program.fence.lock, program.device.relaxed():
        segment.move(moves)
        program.fence.wait()  # before the old arrays may be freed
        _update_records(program, moves, news)


def _operands(program: Program, given: Any) -> list[_Operand]:
    operands = []
    backend = program.backend
    for value in given if isinstance(given, list | tuple) else [given]:
        if backend.owns(value):
            layout = backend.layout(value)
            if layout.device != program.device.index:
                raise ValueError(f"An array is not on {program.device!r}. Move it there.")
            operands.append(_Operand(layout.address, layout, backend.storage(value)))
        elif type(value) is int or is_device_pointer(value):
            operands.append(_Operand(int(value)))
        else:
            raise TypeError(f"Expected a {backend.name} array or an address, not {type(value)}.")
    return operands


def _move(program: Program, old: _Operand, new: _Operand) -> Move:
    before, after = old.layout, new.layout
    if before and after:
        alike = (before.shape, before.dtype) == (after.shape, after.dtype)
        if not (alike and before.steps_like(after)):
            raise ValueError(
                f"Expected a {before.dtype} array of shape {before.shape} and strides "
                f"{before.strides}; got {after.dtype}, {after.shape} and {after.strides}. "
                "Give an array like the old one."
            )
    extent = before.extent if before else _extent_at(program, old.address)
    if old.storage and old.storage.extent.start != extent.start:
        refuse("an old array is a view, which work may reach through its base")
    if extent.start != old.address:
        refuse(f"{old.address:#x} is inside an array, which work may reach from its start")
    for used in _extents(program):
        if used.overlaps(extent) and (used.start != extent.start or used.stop > extent.stop):
            refuse(f"the graph uses another view of the memory at {old.address:#x}")
    if not after and not program.device.allocation_at(new.address):
        raise ValueError(f"{new.address:#x} is not device memory. Pass a live array's address.")
    return Move(extent, new.address)


def _extents(program: Program) -> set[Extent]:
    """Return the memory that unigraph's own launches use. Operators are seen only for a dump."""
    launches = (op for op in program.ops if op.kind is Kind.KERNEL)
    return {each.layout.extent for op in launches for each in (*op.reads, *op.writes)}


def _extent_at(program: Program, address: int) -> Extent:
    """The range of the array behind a bare address."""
    for known in (program.kept, _extents(program)):
        if around := [each for each in known if each.start <= address < each.stop]:
            return Extent(min(each.start for each in around), max(each.stop for each in around))
    extent = program.backend.allocation_at(address, program.device.index)
    if extent is None:
        raise ValueError(f"{address:#x} is not device memory. Pass a live array's address.")
    return extent


def _update_records(program: Program, moves: list[Move], news: list[_Operand]) -> None:
    targets = {old.start: new for old, new in moves}

    def moved(value: Value) -> Value:
        start, layout = value.layout.extent.start, value.layout
        shift = targets.get(start, start) - start
        return value._replace(layout=layout._replace(address=layout.address + shift))

    program.ops[:] = [
        op._replace(reads=tuple(map(moved, op.reads)), writes=tuple(map(moved, op.writes)))
        for op in program.ops
    ]
    for old, _ in moves:
        for kept in [each for each in program.kept if each.start == old.start]:
            if not any(used.overlaps(kept) for used in _extents(program)):
                del program.kept[kept]
    program.kept.update(operand.storage for operand in news if operand.storage)
