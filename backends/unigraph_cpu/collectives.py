"""Records `torch.distributed`'s operators, which must not run until a replay."""

from __future__ import annotations

from typing import Any

import torch

from unigraph_torch.operators import tensors_in
from unigraph_torch.private import finished_work, schema_of, wait_for


def recorded_result(operator: Any, args: Any) -> Any:
    """What an in-place collective returns: its first argument, a handle to wait on, or both."""
    returns = schema_of(operator).returns
    work = finished_work(tensors_in(args[0]))
    return (args[0], work) if len(returns) == 2 else work if returns else None


def replay(operator: Any, operands: Any) -> None:
    args, kwargs = operands
    with torch.no_grad():
        result = operator(*args, **kwargs)
    wait_for(result[-1] if isinstance(result, tuple) else result)
