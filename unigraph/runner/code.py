"""What a function's code names, and which code and objects belong to libraries."""

from __future__ import annotations

import dis
import functools
import sys
from collections import OrderedDict
from types import CodeType
from typing import NamedTuple

# Compilers, kernels, streams and the like: what changes inside them changes no result.
_MACHINERY = (
    *("torch._", "torch.fx.graph.", "torch.fx.node.", "torch.cuda.", "torch.jit."),
    *("torch.utils._", "torch.utils.tensorboard.", "torch.utils.data.dataloader."),
    *("triton.", "cuda.", "cupy.", "cupy_backends.", "paddle.base.", "paddle.device.", "numpy."),
    *("unigraph.backend.", "unigraph.capture.", "unigraph.driver.", "unigraph.portable."),
    *("unigraph.runner.", "unigraph_", "_pytest.", "tqdm.", "rich.", "IPython."),
)
_STANDARD_RECORDS = ("SimpleNamespace", "Namespace", "_local", "Queue", "Event")
_RECORD_MODULES = ("collections.", "configparser.")


class Names(NamedTuple):
    globals: frozenset[str]
    others: frozenset[str]  # attributes, imports, and strings that getattr may be given


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    found = {
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname.endswith(("_GLOBAL", "_GLOBALS")) or instruction.opname == "LOAD_NAME"
    }
    others = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            found |= inner.globals
            others |= inner.others
        elif isinstance(constant, str) and constant.isidentifier():
            others.add(constant)
    return Names(frozenset(found), frozenset(others))


@functools.lru_cache(maxsize=4096)
def is_machinery(kind: type) -> bool:
    """Whether instances are guarded by identity alone."""
    if kind is OrderedDict:  # a module has a dozen, and only their items matter
        return True
    for base in kind.__mro__:
        module = f"{base.__module__}."
        if module.partition(".")[0] in sys.stdlib_module_names:
            if base.__name__ in _STANDARD_RECORDS or module in _RECORD_MODULES:
                return False
        elif not module.startswith(_MACHINERY) and not module.startswith("pybind11"):
            return False
    return True
