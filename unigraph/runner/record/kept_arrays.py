"""Keeps the aliasing of `queue.put(y); return y`, though a replay gives the host call a copy.

The replay returns that very copy, so a later write through either name shows in the other.
"""

from __future__ import annotations

from typing import NamedTuple

from unigraph.capture.ops import Buffer, Value
from unigraph.capture.program import Program
from unigraph.runner.replay.executable import Executable
from unigraph.runner.replay.outputs import Fresh, Handed, Outputs


class KeptArray(NamedTuple):
    """A device array that a host call keeps."""

    value: Value
    identity: int
    """The array's id in the capture."""
    register: int
    """The register that holds the host call's `MadeArguments`, in a replay."""
    leaf: int


def share_with_result(kept: KeptArray, program: Program, executable: Executable) -> bool:
    """Have the result use the array's copy, if it has its memory. Return False if it cannot."""
    buffer, outputs = kept.value.buffer, executable.outputs
    if executable.buffers.overlaps(buffer.extent):  # an argument
        return False
    if not outputs or not (positions := _results_in(buffer, program, outputs)):
        return True
    position, layout = positions[0], kept.value.layout
    # Only a dense array's copy has its strides.
    is_alike = layout.is_dense and outputs.sources[position] == Fresh(layout)
    if len(positions) > 1 or position in outputs.handed or not is_alike:
        return False
    is_same = outputs.positions.get(kept.identity) == position
    outputs.handed[position] = Handed(kept.register, kept.leaf, is_same)
    return True


def _results_in(buffer: Buffer, program: Program, outputs: Outputs) -> list[int]:
    """Return the positions of the results that lie in a buffer, and not in a later one there."""
    later = () if buffer.birth is None else program.buffers[buffer.birth + 1 :]
    if any(each.extent.overlaps(buffer.extent) for each in later):
        return []
    return [
        position
        for position, source in enumerate(outputs.sources)
        if isinstance(source, Fresh) and source.layout.extent.overlaps(buffer.extent)
    ]
