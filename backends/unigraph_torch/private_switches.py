"""The private getters of PyTorch's global switches."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from itertools import product, repeat, starmap
from operator import attrgetter
from typing import Any

import torch

# Every call reads the switches, and their public getters cost several times as much.
is_deterministic: Callable[[], bool] = torch._C._get_deterministic_algorithms
MODE_GETTERS: tuple[Callable[[], object], ...] = (
    is_deterministic,
    torch._C._is_torch_function_enabled,
)
DETERMINISM_DETAILS: tuple[Callable[[], object], ...] = (
    torch._C._get_deterministic_algorithms_warn_only,
    torch._C._get_deterministic_fill_uninitialized_memory,
)
function_mode_count: Callable[[], int] = torch._C._len_torch_function_stack


def function_modes() -> tuple[object, ...]:
    """Each by its identity, or by the default device that it sets. Nothing public lists them."""
    modes = map(torch._C._get_function_stack_at, range(function_mode_count()))
    return tuple(map(_mode_key, modes))


def _mode_key(mode: Any) -> object:
    is_pytorchs = type(mode).__module__.startswith("torch.")
    return type(mode), str(getattr(mode, "device", "")) if is_pytorchs else id(mode)


# In `torch._C`, by the kind of device that they concern. Some exist only in some builds.
_LIBRARY_GETTERS = {
    None: (
        "_get_flash_sdp_enabled",
        "_get_math_sdp_enabled",
        "_get_math_sdp_allow_fp16_bf16_reduction",
        "_get_default_device",
        "_is_grad_layout_enforcement_enabled",
    ),
    "cpu": (
        "_get_mkldnn_enabled",
        "_get_mkldnn_deterministic",
        "_get_nnpack_enabled",
        "_get_qengine",
        "_get_cpu_allow_fp16_reduced_precision_reduction",
    ),
    "cuda": (
        "_get_cublas_allow_fp16_reduced_precision_reduction",
        "_get_cublas_allow_bf16_reduced_precision_reduction",
        "_get_cublas_allow_fp16_accumulation",
        "_get_cublaslt_prefer_grouped_gemm",
        "_get_sm_carveout_experimental",
        "_cuda_tunableop_is_enabled",
        "_get_cudnn_enabled",
        "_get_cudnn_benchmark",
        "_get_cudnn_deterministic",
        "_get_cudnn_depthwise_kernel",
        "_get_mem_efficient_sdp_enabled",
        "_get_cudnn_sdp_enabled",
        "_get_fa3_sdp_enabled",
        "_get_fa4_sdp_enabled",
        "_get_native_aot_enabled",
        "_get_native_aot_unconditional_masked",
        "_get_overrideable_sdp_enabled",
    ),
}


def library_getters(device_type: str | None) -> list[Callable[[], object]]:
    """For what `torch.backends` holds; with None, the part that concerns every device."""
    core: Any = torch._C
    getters = [getattr(core, name) for name in _LIBRARY_GETTERS[device_type] if hasattr(core, name)]
    if device_type is None:
        return [*getters, *_python_switch_getters()]
    library = "cuda" if device_type == "cuda" else "mkldnn"
    precision = core._get_fp32_precision_getter
    getters += (partial(precision, library, work) for work in ("matmul", "conv", "rnn"))
    if device_type == "cuda":
        getters += (
            _converted(tuple, core._get_sdp_priority_order),
            _converted(attrgetter("value"), core._get_blas_preferred_backend),
            _converted(attrgetter("value"), core._get_linalg_preferred_backend),
        )
        if off := getattr(sys.modules.get("torch._native.registry"), "_filter_state", None):
            getters.append(lambda: (*off._dsl_names, *off._op_symbols, *off._dispatch_keys))
    return getters


def _converted(convert: Callable[[Any], object], get: Callable[[], Any]) -> Callable[[], object]:
    """Gives what the native launcher compares by itself, and takes no Python frame."""
    return map(convert, starmap(get, repeat(()))).__next__


def _python_switch_getters() -> list[Callable[[], object]]:
    places = [(torch.backends.mha, "_is_fastpath_enabled")]
    if registry := sys.modules.get("torch.nn.attention._registry"):
        places.append((registry, "_FLASH_ATTENTION_ACTIVE"))
    einsum: Any = torch.backends.opt_einsum
    if einsum.is_available():  # an assignment lands on the outer module, `flags` on the inner
        places += product((einsum, einsum.m), ("enabled", "strategy"))
    return [partial(vars(module).get, name) for module, name in places]
