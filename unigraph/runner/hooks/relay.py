"""Makes a call from frames that look like those of the line that wrote it.

`logging` and `warnings` take their file, line and function from the caller's frames. A replay has
none of the user's frames, so it calls through stand-ins.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType
from typing import Any

Relay = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes a function, its arguments and its keywords."""

_INNERMOST: Relay = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731
_OUTER = lambda inner, *call: inner(*call)  # noqa: E731


def relay_of(frames: Iterable[FrameType]) -> Relay:
    """Return a relay through stand-ins for some frames, of which the innermost comes first."""
    relay: Any = None
    for frame in frames:
        code = frame.f_code
        place = code.co_filename, code.co_name, code.co_qualname, frame.f_lineno
        function = FunctionType(_code_at(*place, is_outer=bool(relay)), frame.f_globals)
        relay = functools.partial(function, relay) if relay else function
    return relay or _INNERMOST


@functools.lru_cache(maxsize=1024)
def _code_at(file: str, name: str, qualified: str, line: int, is_outer: bool) -> CodeType:
    code: CodeType = (_OUTER if is_outer else _INNERMOST).__code__
    return code.replace(co_filename=file, co_name=name, co_qualname=qualified, co_firstlineno=line)
