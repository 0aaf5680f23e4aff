"""What CuPy's ufuncs compute. One that has no row here is left alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from unigraph.fusion.expression import Apply, Expression

SINGLE = frozenset(("float32",))
FLOATS = SINGLE | {"float64"}
NARROW_INTEGERS = frozenset(("int8", "uint8", "int16"))
INTEGERS = NARROW_INTEGERS | {"int32", "int64"}
BOOL = frozenset(("bool",))
NUMBERS = FLOATS | INTEGERS
DTYPES = NUMBERS | BOOL


class Loop(NamedTuple):
    """The dtypes that a ufunc computes in, whatever those of its arrays."""

    inputs: tuple[str, ...]
    output: str


def _unless_nan(function: str) -> str:
    return f"isnan({{0}}) | isnan({{1}}) ? T(__int_as_float(0x7fffffff)) : {function}({{0}}, {{1}})"


RULES: dict[str, dict[frozenset[str], str]] = {
    "copy": {DTYPES: "{0}"},
    "add": {NUMBERS: "{0} + {1}", BOOL: "{0} | {1}"},
    "subtract": {NUMBERS: "{0} - {1}"},
    "multiply": {NUMBERS: "{0} * {1}", BOOL: "{0} & {1}"},
    "true_divide": {NUMBERS: "T({0}) / T({1})"},
    "negative": {NUMBERS: "-{0}"},
    "square": {NUMBERS: "{0} * {0}"},
    "absolute": {FLOATS: "fabs({0})", INTEGERS - {"uint8"}: "{0} > 0 ? {0} : -{0}"},
    "maximum": {FLOATS: _unless_nan("max"), INTEGERS: "max({0}, {1})"},
    "minimum": {FLOATS: _unless_nan("min"), INTEGERS: "min({0}, {1})"},
    "clip": {NUMBERS: "{1} > {2} ? {2} : ({0} < {1} ? {1} : ({0} > {2} ? {2} : {0}))"},
    "where": {DTYPES: "{0} ? {1} : {2}"},
    "equal": {DTYPES: "{0} == {1}"},
    "not_equal": {DTYPES: "{0} != {1}"},
    "less": {DTYPES: "{0} < {1}"},
    "less_equal": {DTYPES: "{0} <= {1}"},
    "greater": {DTYPES: "{0} > {1}"},
    "greater_equal": {DTYPES: "{0} >= {1}"},
    "logical_and": {DTYPES: "{0} && {1}"},
    "logical_or": {DTYPES: "{0} || {1}"},
    "logical_not": {DTYPES: "!{0}"},
    "bitwise_and": {INTEGERS | BOOL: "{0} & {1}"},
    "bitwise_or": {INTEGERS | BOOL: "{0} | {1}"},
    "bitwise_xor": {INTEGERS | BOOL: "{0} ^ {1}"},
    "invert": {INTEGERS: "~{0}", BOOL: "!{0}"},
    "isnan": {FLOATS: "isnan({0})"},
    "isinf": {FLOATS: "isinf({0})"},
    "isfinite": {FLOATS: "isfinite({0})"},
    "rint": {FLOATS: "rint({0})"},
    "sqrt": {FLOATS: "sqrt({0})"},
    "exp": {FLOATS: "exp({0})"},
    "expm1": {FLOATS: "expm1({0})"},
    "sin": {FLOATS: "sin({0})"},
    "cos": {FLOATS: "cos({0})"},
    "tan": {FLOATS: "tan({0})"},
    "arcsin": {FLOATS: "asin({0})"},
    "arctan": {FLOATS: "atan({0})"},
    "arctan2": {FLOATS: "atan2({0}, {1})"},
    "hypot": {FLOATS: "hypot({0}, {1})"},
    "sinh": {FLOATS: "sinh({0})"},
    "cosh": {FLOATS: "cosh({0})"},
    "tanh": {FLOATS: "tanh({0})"},
    # CuPy lets the compiler contract, and in float64 that changes the code of these.
    "arccos": {SINGLE: "acos({0})"},
    "log": {SINGLE: "log({0})"},
    "log2": {SINGLE: "log2({0})"},
    "log10": {SINGLE: "log10({0})"},
    "log1p": {SINGLE: "log1p({0})"},
    "power": {SINGLE: "powf({0}, {1})"},
}
"""By the dtype of the loop's last input: CuPy's own code, with `T` for the type of its output."""


def expression_of(
    name: str, loop: Loop, operands: Sequence[Expression], dtype: str
) -> Expression | None:
    """For a result of `dtype`. As in CuPy's kernel, there is a cast on each side of the loop."""
    code = next((code for dtypes, code in RULES[name].items() if loop.inputs[-1] in dtypes), None)
    casts = [
        *zip((each.dtype for each in operands), loop.inputs, strict=True),
        (loop.output, dtype),
    ]
    if not code or not all(_is_defined(*each) for each in casts):
        return None
    if name == "copy" and {operands[0].dtype, loop.output} == {dtype}:
        return operands[0]
    # Each operator flushes denormals by itself, so the compiler must not see that -(-x) is x.
    hidden = (Apply(f"opaque<{at}>({{0}})", e.dtype, (e,)) for at, e in enumerate(operands))
    inputs = tuple(map(_cast, hidden, loop.inputs))
    return _cast(Apply(code.replace("T(", f"{loop.output}("), loop.output, inputs), dtype)


def _is_defined(source: str, target: str) -> bool:
    """What a float out of a narrow integer's range gives depends on the code around the cast."""
    return {source, target} <= DTYPES and not (source in FLOATS and target in NARROW_INTEGERS)


def _cast(value: Expression, dtype: str) -> Expression:
    return value if value.dtype == dtype else Apply("{0}", dtype, (value,))
