"""Makes idle graphs give way when PyTorch's allocator runs out of memory.

The allocator tells its observers only once it has given up, so the allocation that failed cannot
be saved. The graphs are dropped, the error gets a note, and a second try finds their memory. In a
warm-up, unigraph makes that second try itself. docs/pools-and-modes.md says why no more is safe.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from unigraph.backend import give_way
from unigraph_torch import private
from unigraph_torch.operators import draws_random_numbers


class _Relief(threading.local):
    count = 0
    """How often graphs have given way to one of this thread's allocations."""
    will_retry = False


_relief = _Relief()


@functools.cache
def observe_allocator() -> None:
    """Attach the observer, once. PyTorch cannot detach one."""
    private.on_out_of_memory(_on_out_of_memory)


def _on_out_of_memory(device: int, *_: int) -> None:
    if nbytes := give_way(device):
        _relief.count += 1
        note = (
            f"unigraph has now dropped idle CUDA graphs that held {nbytes >> 20} MiB on this GPU, "
            "so the same call may succeed if you make it again."
        )
        frame = sys._getframe().f_back  # autograd's thread has no Python frames
        if frame and not _relief.will_retry:
            _note_next_error(frame, note)


def _note_next_error(frame: FrameType, note: str) -> None:
    """Add a note to the error that the frame's call into C is about to raise.

    The error does not exist yet, so the frame is traced until its next event. A debugger that is
    tracing keeps its hook, and the error then has no note.
    """

    def on_event(frame: FrameType, event: str, argument: Any) -> None:
        sys.settrace(None)
        frame.f_trace = None
        if event == "exception" and isinstance(argument[1], torch.OutOfMemoryError):
            argument[1].add_note(note)

    if sys.gettrace() is None:
        frame.f_trace = on_event
        sys.settrace(lambda *_: None)


def with_second_try(run: Callable[[], Any], operator: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator on the GPU, and once more if graphs gave way when it ran out of memory.

    Only PyTorch's own functional operators are repeated, since another may have had an effect.
    """
    if operator.namespace != "aten" or private.schema_of(operator).is_mutable:
        return run()
    draws = draws_random_numbers(operator, args, kwargs)
    generators = _generators_of(args, kwargs) if draws else []
    count, offsets = _relief.count, [each.get_offset() for each in generators]
    _relief.will_retry = True
    try:
        return run()
    except torch.OutOfMemoryError:
        if _relief.count == count:
            raise
    finally:
        _relief.will_retry = False
    for generator, offset in zip(generators, offsets, strict=True):
        generator.set_offset(offset)
    return run()


def _generators_of(args: Any, kwargs: Any) -> list[torch.Generator]:
    given = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator))
    default = torch.cuda.default_generators[private.current_device()]
    return [default, *(each for each in given if each.device.type == "cuda")]
