"""Writes a trace as text, with a line for each op."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

from unigraph.backend import Extent
from unigraph.capture.ops import Buffer, Kind, Op, Value, buffers_of
from unigraph.runner.trace.trace import Trace

_MOST_OPERANDS = 6  # an optimizer's operators take every parameter


def text_of(
    trace: Trace, inputs: Sequence[str], outputs: Sequence[str], state: Mapping[Extent, str]
) -> str:
    """The other arguments name the call's leaves, those of its result, and its state's blocks."""
    names = _Names(state)
    for leaf, value in trace.inputs.items():
        names.known.setdefault(value.buffer, inputs[leaf])
    lines = [f"inputs {_listed([inputs[each] for each in trace.inputs])}"] * bool(trace.inputs)
    lines += _lines(trace.ops, names)
    lines += (f"{outputs[at]} = {names.of(value)}" for at, value in trace.outputs.items())
    return "\n".join(lines)


class _Names:
    def __init__(self, state: Mapping[Extent, str]) -> None:
        self.known: dict[Buffer, str] = {}
        self._state, self._count = state, 0

    def of(self, value: Value) -> str:
        buffer = value.buffer
        if buffer.birth is None and buffer.extent in self._state:
            return self._state[buffer.extent]
        if buffer not in self.known:
            self._count += 1
            self.known[buffer] = f"%{self._count}"
        return self.known[buffer]


def _lines(ops: Sequence[Op], names: _Names) -> Iterator[str]:
    for op in ops:
        if op.kind is Kind.OPERATOR and not buffers_of((*op.writes, *op.results)):
            continue  # it gives an empty array
        reads = _listed([names.of(each) for each in op.reads])
        new = [each for each in op.results if each.buffer in op.new_buffers]
        targets = [f"{names.of(each)}: {_type_of(each)}" for each in new]
        targets += dict.fromkeys(map(names.of, op.writes if op.kind is not Kind.EAGER_CALL else ()))
        line = f"{_listed(targets)} = " if targets else ""
        line += "" if op.kind is Kind.OPERATOR else f"{op.kind.value} "
        line += (op.name or "").removesuffix("()") + ("" if op.kind is Kind.CHECK else f"({reads})")
        line += "" if op.stream is None else f" on stream {op.stream}"
        yield line + (f"  # {os.path.basename(op.where.file)}:{op.where.line}" if op.where else "")


def _listed(items: Sequence[str]) -> str:
    more = [f"and {len(items) - _MOST_OPERANDS} more"] * (len(items) > _MOST_OPERANDS)
    return ", ".join([*items[:_MOST_OPERANDS], *more])


def _type_of(value: Value) -> str:
    return f"{value.layout.dtype}[{', '.join(map(str, value.layout.shape))}]"
