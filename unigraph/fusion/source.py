"""Writes a lowered group as CUDA C. Addresses and scalars are parameters, so layers share it."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Iterator, Sequence
from importlib import resources
from itertools import groupby
from typing import NamedTuple

from unigraph.fusion.expression import Scalar
from unigraph.fusion.indices import Index
from unigraph.fusion.instructions import (
    ELEMENT,
    LANE,
    ROW,
    THREAD,
    Compute,
    InRange,
    Instruction,
    Load,
    Moments,
    Section,
    Store,
    Sum,
)
from unigraph.fusion.lowering import SMALL, Lowered, Member

_WARP = 32
_LARGEST_NARROW_INDEX = (1 << 31) - 1
_MOST_EARLY_THREADS = 1 << 16  # more would take the GPU from the kernel that they wait for


class Source(NamedTuple):
    name: str
    text: str
    blocks: int
    threads: int
    starts_early: bool


@functools.cache
def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def source_of(lowered: Lowered, members: Sequence[Member]) -> Source:
    words = dict.fromkeys(
        each.name.rpartition(":")[2].partition(".")[0].strip("_") for each in members
    )
    name = "_".join(["fused", *filter(str.isidentifier, words)][:6])
    threads = max(map(_block_size, lowered.sections), default=0)
    body, blocks = [], 0
    for section in lowered.sections:
        first, blocks = blocks, blocks + _block_count(section, threads)
        lines = "\n".join(_Writer(lowered, section, first, threads).lines())
        body.append(f"if (blockIdx.x < {blocks}) {{\n{textwrap.indent(lines, '    ')}\n}}")
    is_early = blocks * threads <= _MOST_EARLY_THREADS
    parameters = [f"{_type(each.dtype)}* p{at}" for at, each in enumerate(lowered.pointers)]
    parameters += (f"{_type(each.dtype)} s{at}" for at, each in enumerate(lowered.scalars))
    code = "wait_for_inputs();\n" * is_early + " else ".join(body)
    has_rows = any(each.space.columns for each in lowered.sections)
    text = (
        f"using index_t = unsigned{'' if _is_narrow(members) else ' long long'};\n\n"
        f"{header('intrinsics.cuh')}\n{header('lanes.cuh')}\n{header('rows.cuh') * has_rows}\n"
        f'extern "C" __global__ void __launch_bounds__({threads}) {name}(\n'
        f"        {', '.join(parameters)}) {{\n{textwrap.indent(code, '    ')}\n}}\n"
    )
    return Source(name, text, blocks, threads, is_early)


def _block_size(section: Section) -> int:
    if section.space.columns:
        return -(-section.threads // _WARP) * _WARP
    return 128 if section.space.size < SMALL else 256


def _block_count(section: Section, threads: int) -> int:
    size, columns = section.space
    return size // columns if columns else -(-section.threads // threads)


def _is_narrow(members: Sequence[Member]) -> bool:
    layouts = (view.layout for each in members for view in (*each.given, each.target))
    return max(each.extent.stop // each.itemsize for each in layouts) <= _LARGEST_NARROW_INDEX


def _type(dtype: str) -> str:
    return "boolean" if dtype == "bool" else dtype


class _Writer:
    """All loads come first, so that they overlap, and an element may be stored in place."""

    def __init__(self, lowered: Lowered, section: Section, first_block: int, threads: int) -> None:
        self._lowered, self._section = lowered, section
        self._block, self._threads = f"index_t(blockIdx.x - {first_block})", threads

    def lines(self) -> Iterator[str]:
        instructions = list(enumerate(self._section.instructions))
        yield f"constexpr int LANES = {self._section.lanes};"
        yield from self._position()
        yield from (f"Lanes<{_type(each.dtype)}, LANES> v{at};" for at, each in instructions)
        yield from (self._load(at, each) for at, each in instructions if isinstance(each, Load))
        rest = (pair for pair in instructions if not isinstance(pair[1], Load))
        for is_sum, run in groupby(rest, lambda pair: isinstance(pair[1], Sum | Moments)):
            lines = [self._statement(*pair) for pair in run]
            yield from lines if is_sum else ("EACH_LANE {", *(f"    {e}" for e in lines), "}")
        yield from map(self._store, self._section.stores)

    def _position(self) -> Iterator[str]:
        """A thread with no element of its own takes the last one, and stores nothing."""
        section, (size, columns) = self._section, self._section.space
        if columns:
            last = section.threads - 1
            yield f"const index_t {ROW} = {self._block}, {THREAD} = min(threadIdx.x, {last}u);"
            yield f"__shared__ Lanes<float32, 4> summands[{-(-columns // 4)}];"
        elif section.are_neighbours:
            yield f"const index_t {THREAD} = {self._block} * {self._threads} + threadIdx.x;"
            yield f"if ({THREAD} >= {section.threads}) return;"
        else:
            yield f"const index_t first = {self._block} * {self._threads} * LANES + threadIdx.x;"
            yield "Lanes<index_t, LANES> elements;"
            element = f"min(first + {LANE} * {self._threads}, index_t({size - 1}))"
            yield f"EACH_LANE elements[{LANE}] = {element};"

    def _index(self, index: Index) -> str:
        return str(index).replace(ELEMENT, f"elements[{LANE}]")

    def _load(self, at: int, load: Load) -> str:
        pointer = f"p{self._lowered.pointers.index(load.pointer)}"
        if (start := self._section.vector_start(load.offset)) is not None:
            return f"v{at} = lanes_at<LANES>({pointer} + ({start}));"
        return f"EACH_LANE v{at}[{LANE}] = {pointer}[{self._index(load.offset)}];"

    def _statement(self, at: int, instruction: Instruction) -> str:
        match instruction:
            case Sum(operand, order):
                shape = ", ".join(map(str, (self._section.space.columns, *order)))
                return f"v{at} = row_sum<{shape}>(v{operand}, summands);"
            case Moments(operand, interpolates):
                form = f"{self._section.space.columns}, {str(interpolates).lower()}"
                return f"v{at} = row_moments<{form}>(v{operand}, summands);"
            case Scalar():
                value = f"s{self._lowered.scalars.index(instruction)}"
            case InRange(index, within):
                value = f"index_t({self._index(index)}) - {within.start}u < {len(within)}u"
            case Compute(code, operands):
                value = code.format(*(f"v{each}[{LANE}]" for each in operands))
        return f"v{at}[{LANE}] = {_type(instruction.dtype)}({value});"

    def _store(self, store: Store) -> str:
        section, (size, columns) = self._section, self._section.space
        pointer, value = f"p{self._lowered.pointers.index(store.pointer)}", f"v{store.operand}"
        element = f"{pointer}[{self._index(store.offset)}]"
        if store.is_per_row:
            return f"if (threadIdx.x == 0) {element} = {value}[0];"
        if not section.are_neighbours:
            is_own = f"first + {LANE} * {self._threads} < {size}"
            return f"EACH_LANE if ({is_own}) {element} = {value}[{LANE}];"
        guard = f"if (threadIdx.x < {section.threads}) " * bool(columns)
        if (start := section.vector_start(store.offset)) is not None:
            return f"{guard}lanes_at<LANES>({pointer} + ({start})) = {value};"
        return f"EACH_LANE {guard}{element} = {value}[{LANE}];"
