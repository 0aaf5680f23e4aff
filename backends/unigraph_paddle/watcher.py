"""Decides, for each of Paddle's calls under `graphed`, whether the host has a part in it."""

from __future__ import annotations

from numbers import Number
from typing import Any

import paddle

from unigraph.backend import Backend, CaptureStatus, Host, Observer
from unigraph_paddle import private, reads, stand_ins, steps
from unigraph_paddle.generators import Generators
from unigraph_paddle.stand_ins import Operator
from unigraph_paddle.tensors import alias_of, leaves_in, map_tensors

_OUTSIDE = "Draw them outside the function, and pass them in"


class Watcher:
    """The watcher of one warm-up or capture. It passes reads and steps to the core's `Host`."""

    def __init__(self, backend: Backend, observer: Observer, generators: Generators) -> None:
        assert observer.host
        self._observer, self._generators = observer, generators
        self._host: Host = observer.host
        self._steps = steps.Steps(backend, observer, self._host)
        index = backend.current_device()
        # `explain` says that it is capturing, and yet makes a real call.
        status = backend.device(index).capture_status(backend.stream_handle(index))
        self._has_capture = status is not CaptureStatus.NONE

    @property
    def _is_capturing(self) -> bool:
        return self._has_capture and self._observer.capturing

    def __call__(self, name: str, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in reads.READS and args and self._steps.is_plain(args[0]):
            with stand_ins.past_watcher():
                return reads.read(self._host, self._is_capturing, name, operator, args, kwargs)
        if name in steps.CHECKED_DRAWS or steps.is_draw(name, args):
            return self._draw(name, operator, args, kwargs)
        if self._is_capturing and self._steps.tracers_in((args, kwargs)):
            args, kwargs = self._steps.with_values_only(name, args, kwargs)
            if self._steps.tracers_in((args, kwargs)):
                return self._steps.feed(name, operator, args, kwargs)
        return self._run(name, operator, args, kwargs)

    def _draw(self, name: str, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        host, cause = self._host, f"{name} draws random numbers"
        is_read = name in steps.CHECKED_DRAWS
        if not self._is_capturing:
            with self._generators.drawing():
                return (self._read if is_read else self._run)(name, operator, args, kwargs)
        if steps.is_feeding():  # `feed` has called back, in the segment that it leaves out
            with self._generators.rewound():
                return self._run(name, operator, args, kwargs)
        self._observer.refuse_in_body(cause, "Draw them for all rounds before it")
        if obstacle := self._steps.obstacle(args, kwargs):
            self._observer.refuse(f"{cause} {obstacle}", _OUTSIDE)
        host.draws = True
        if is_read:
            args, kwargs = map_tensors(alias_of, host.specialized((args, kwargs)))
            return self._read(name, operator, args, kwargs)
        return self._steps.feed(name, operator, *self._steps.with_values_only(name, args, kwargs))

    def _read(self, name: str, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        with stand_ins.past_watcher():
            return self._host.read(name, operator, args, kwargs)

    def _run(self, name: str, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_capturing:  # the core confirms by this that tracers lead to the same operators
            self._host.note_scalars(lambda: (name, *map(_describe, leaves_in((args, kwargs)))))
        with stand_ins.past_watcher():
            return operator(*args, **kwargs)


def _describe(argument: Any) -> object:
    """Return what is the same about an operator's argument in two captures that agree."""
    if isinstance(argument, paddle.Tensor):
        return argument.shape if private.has_memory(argument) else None
    return repr(argument) if isinstance(argument, Number | str) else type(argument)
