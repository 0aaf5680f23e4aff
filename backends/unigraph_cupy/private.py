"""Every private CuPy API that unigraph uses, each with its reason."""

from __future__ import annotations

import re
import sys
from operator import attrgetter
from types import FrameType
from typing import Any

import cupy


def default_random_state(device: int) -> Any:
    """The state behind `cupy.random`'s functions, if any. The public getter would create it."""
    return cupy.random._generator._random_states.get(device)


def host_seed(state: Any) -> Any:
    """Where a RandomState's own kernels have got to, which nothing public shows."""
    return getattr(state, "_rk_seed", None)


def set_host_seed(state: Any, seed: Any) -> None:
    state._rk_seed = seed


def is_drawing(frame: FrameType | None) -> bool:
    """Return whether a frame of CuPy's runs for a RandomState, whose draws have no hook."""
    while frame and str(frame.f_globals.get("__name__")).startswith("cupy."):
        if frame.f_globals is vars(cupy.random._generator):
            return True
        frame = frame.f_back
    return False


def is_making_random_state(caller: FrameType) -> bool:
    """Return whether a RandomState's method is called by its constructor, which seeds it."""
    return caller.f_code is cupy.random.RandomState.__init__.__code__


def draws_from_default(caller: FrameType, state: Any) -> bool:
    """Return whether a RandomState's method is called by one of `cupy.random`'s functions."""
    is_cupys = str(caller.f_globals.get("__name__")).startswith("cupy.")
    return is_cupys and state is default_random_state(cupy.cuda.runtime.getDevice())


STATE_SETTERS = tuple(f"cupy.random._generator.{e}." for e in ("set_random_state", "reset_states"))
"""The functions that replace the default state. No public name tells where they are defined."""

PRODUCTS = {
    "cupy_backends.cuda.libs.cublas": (
        "cublasSetStream_v2",
        ("gemmEx", "gemmStridedBatchedEx", "sgeam", "dgeam", *(f"{e}gemmBatched" for e in "sdcz")),
    ),
    "cupy_backends.cuda.libs.cusparse": ("cusparseSetStream", ("spMV", "spMM")),
}
"""By the module of CuPy's wrappers, which no switch lets into a capture: the C function that sets a
handle's stream, and the wrappers behind products and transposes."""


def parameters_of(wrapper: Any) -> list[str]:
    """Return the C types of a wrapper's parameters, which only its docstring shows."""
    found = re.match(r"\w+\((.+?)\)", wrapper.__doc__ or "")
    return [each.rpartition(" ")[0] for each in found[1].split(", ")] if found else []


def is_fused(callee: object) -> bool:
    """Return whether it is what `cupy.fuse` gives, whose class is private."""
    return isinstance(callee, cupy._core.fusion.Fusion)


GET_DEFAULTS = {"stream": None, "order": "C", "out": None, "blocking": True}
"""The parameters of `ndarray.get`, which is compiled without a signature. CuPy's compiled code
reads every array through that method, and finds it on the class, so a stand-in there sees all."""


def generator_state(generator: Any) -> Any:
    """Return the array that a Generator's kernels advance. Only its address is public."""
    return getattr(generator.bit_generator, "_state", None)


_WRAPPED_UFUNCS = {
    "copy": "_core.elementwise_copy",
    "clip": "_core._routines_math.clip",
    "where": "_sorting.search._where_ufunc",
}


def ufunc(name: str) -> Any:
    """Returns the ufunc behind a kernel's name. Three public names are functions that wrap one."""
    return attrgetter(_WRAPPED_UFUNCS.get(name, name))(cupy)


def loop_dtypes(owner: Any, function: int) -> tuple[str, ...]:
    """Returns the types of the inputs and the output that one of a ufunc's kernels computes in.

    Only the ufunc's memo of kernels tells. It is empty for any other kernel, or one with a mask.
    """
    for (_, loop, _, has_mask), kernel in list(owner._kernel_memo.items()):
        if kernel.ptr == function and not has_mask:
            return tuple(each.name for each in (*loop.in_types, loop.out_types[0]))
    return ()


def blank_plan() -> Any:
    """Something that the plan cache can hold and print. The constructor would call cuFFT."""
    kind = sys.modules["cupy.cuda.cufft"].Plan1d
    return kind.__new__(kind)


UNCACHED_PLAN_MAKERS = ("get_fft_plan", "_get_cufft_plan_nd")
"""The functions behind `with get_fft_plan(x):`. No hook tells of the plans that they make."""


def is_borrowed(stream: Any) -> bool:
    """Whether `Stream.from_external` made it, so that its real owner may destroy it."""
    return getattr(stream, "_foreign_stream_ref", None) is not None
