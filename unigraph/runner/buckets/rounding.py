"""How far a padded call may be from an unpadded one by rounding alone.

Libraries choose kernels by shape, so the two add in different orders, and the difference grows
through a network's layers. It is then in proportion to an array's typical element, and not to each
element: `verify`'s tolerance alone would reject a sound model at the elements near zero.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from unigraph.runner.passes.dry_run import Reading
from unigraph.runner.passes.verify import TOLERANCES

_SHARES = {  # of an element's size plus the typical size
    "float64": 1e-10,
    "complex128": 1e-10,
    "float32": 1e-4,
    "complex64": 1e-4,
    "tf32": 1e-2,
    "float16": 2e-2,
    "bfloat16": 1e-1,
}
_MOST_BIAS = 1 / 8  # of the share: about one unit in the last place, for the 16-bit types


def coarsest_type(dtypes: Iterable[str]) -> str:
    """Return the floating-point type among these that rounds most."""
    return max({"float64", *dtypes} & _SHARES.keys(), key=_SHARES.__getitem__)


def allowance(want: Reading, got: Reading, before: object, precision: str) -> Any:
    """Return what to add to `verify`'s `atol`, for each element of two readings of one shape.

    `before` is the array's reading from before the call, if it existed then. `precision` is the
    coarsest type that the call computes in.
    """
    if want.dtype not in TOLERANCES:
        return 0.0
    with np.errstate(all="ignore"):
        wide = np.float32 if want.dtype == "float16" else None
        size, computed = np.abs(want.values, dtype=wide), want.values
        is_updated = isinstance(before, Reading) and before.values.shape == size.shape
        if is_updated and isinstance(before, Reading) and (before.values != want.values).any():
            # A small step of a large total, or of a weight, is measured by the step.
            computed = np.subtract(want.values, before.values, dtype=wide)
            size = np.fmin(size, np.abs(computed))
        size = np.nan_to_num(size, posinf=0)
        # Equal elements say nothing of the rounding, and may be a mask's huge constants.
        differs = (want.values != got.values) & np.isfinite(want.values) & np.isfinite(got.values)
        share = _SHARES[coarsest_type([precision, want.dtype])]
        errors = np.subtract(got.values[differs], want.values[differs], dtype=wide)
        if not differs.any() or _is_scaled(computed[differs], errors, share * _MOST_BIAS):
            return 0.0
        return share * (size + float(size[differs].mean(dtype=np.float64)))


def _is_scaled(values: Any, errors: Any, most: float) -> bool:
    """Return whether the errors are mainly one factor on the values, which rounding never is.

    A mean that counts the padding gives such errors, and they may be smaller than bfloat16's noise.
    """
    values, errors = (each.astype(np.promote_types(each.dtype, float)) for each in (values, errors))
    norm = np.linalg.norm(values)
    bias = np.vdot(values, errors) / norm**2
    return bool(abs(bias) > most + np.linalg.norm(errors - bias * values) / norm)
