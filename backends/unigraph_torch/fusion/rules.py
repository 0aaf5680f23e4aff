"""What each operator's CUDA kernel computes, down to the order of its roundings.

A row also serves the operator's in-place and `out=` forms. The core proves it on the user's machine
before it is used. Where releases differ, a row has a formula for each, and the proof picks one.
"""

from __future__ import annotations

import math

from unigraph.fusion.expression import FLOATS, Apply, Expression, OneOf
from unigraph_torch.fusion import movement, reductions
from unigraph_torch.fusion.arguments import (
    HALVES,
    INTEGERS,
    Arguments,
    Changing,
    Given,
    Rule,
    cast,
    computed,
    require,
    scalar,
    widened,
)

_SQRT_HALF, _SQRT_2_OVER_PI = math.sqrt(0.5), math.sqrt(2 / math.pi)
_SIGMOID = "(T(1) / (T(1) + exp(-{0})))"
_GELU_INNER = f"tanh(T({_SQRT_2_OVER_PI}) * fma(T(0.044715), {{0}} * {{0}} * {{0}}, {{0}}))"


def _row(
    floats: str | None,
    arrays: str = "self",
    numbers: str = "",
    *,
    integers: str | None = None,
    halves: str | None = None,
) -> Rule:
    """The code's operands are the arrays, which decide the type, and then the numbers."""

    def rule(given: Arguments) -> Expression:
        dtype = given.common(*arrays.split())
        code = integers if dtype in INTEGERS else (dtype in HALVES and halves) or floats
        require(code)
        assert code
        operands = (given.wide(name, dtype) for name in f"{arrays} {numbers}".split())
        return computed(code, dtype, *operands)

    return rule


def _sum(first: str, second: str, sign: int) -> Rule:
    """Integers wrap around, which in C only unsigned ones may."""

    def rule(given: Arguments) -> Expression:
        dtype, alpha = given.common("self", "other"), given.any_number("alpha")
        operands = [given.wide(name, dtype) for name in (first, second)]
        if dtype in INTEGERS:
            code = "uint64({0}) " + "+-"[sign < 0] + " uint64({1}) * uint64({2})"
            return computed(code, dtype, *operands, scalar(alpha, dtype))
        if alpha == 1:
            return computed("{0} + {1}" if sign > 0 else "{0} - {1}", dtype, *operands)
        factor = alpha.mapped(f"{sign} * {{0}}") if isinstance(alpha, Changing) else sign * alpha
        return computed("fma({2}, {1}, {0})", dtype, *operands, scalar(factor, widened(dtype)))

    return rule


def _quotient(given: Arguments) -> Expression:
    dtype, divisor = given.common("self", "other"), given["other"]
    require(dtype in FLOATS and given.get("rounding_mode") is None)
    if isinstance(divisor, Given):
        return _row("{0} / {1}", "self other")(given)
    if isinstance(divisor, Changing):
        reciprocal = scalar(divisor.mapped("1.0 / float64({0})", "float64"), widened(dtype))
    else:
        require(given.number("other") and math.isfinite(divisor))
        reciprocal = scalar(1 / divisor, widened(dtype))
    return computed("{0} * {1}", dtype, given.wide("self", dtype), reciprocal)


_POWERS = {
    0: "T(1)",
    1: "{0}",
    2: "{0} * {0}",
    3: "rounded({0} * {0}) * {0}",
    0.5: "sqrt({0})",
    -0.5: "rsqrt({0})",
    -1: "T(1) / {0}",
    -2: "1.0 / rounded({0} * {0})",
}


def _power(given: Arguments) -> Expression:
    dtype = given.array("self").read.dtype
    require(dtype in FLOATS and dtype == given.dtype)
    base = given.wide("self", dtype)
    if code := _POWERS.get(given.number("exponent")):
        return computed(code, dtype, base)
    require(dtype != "float64")  # without contraction, one result in 100,000 is a bit off
    return computed("pow({0}, {1})", dtype, base, given.narrow("exponent", dtype))


def _test(code: str, arrays: str = "self other") -> Rule:
    def rule(given: Arguments) -> Expression:
        dtype = given.promoted(*arrays.split())
        return Apply(code, "bool", tuple(given.narrow(name, dtype) for name in arrays.split()))

    return rule


def _clamp(*limits: tuple[str, str]) -> Rule:
    """Takes each limit's name, and the function that applies it.

    Since PyTorch 2.14 a value that equals a limit is kept, so -0.0 passes a lower limit of 0.0.
    """

    def rule(given: Arguments) -> Expression:
        dtype, by_function, by_comparison = given.array("self").read.dtype, "{0}", "{0}"
        require(dtype == given.dtype != "bool")
        present = [(name, function) for name, function in limits if given[name] is not None]
        for at, (name, function) in enumerate(present, 1):
            require(not math.isnan(given.number(name)))
            limit, beyond = f"{{{at}}}", "<" if function == "max" else ">"
            by_function = f"{function}({by_function}, {limit})"
            by_comparison = f"({by_comparison} {beyond} {limit} ? {limit} : {by_comparison})"
        operands = [given.wide(name, dtype) for name in ("self", *dict(present))]
        codes = "{0} != {0} ? {0} : " + by_function, by_comparison
        return OneOf(tuple(computed(each, dtype, *operands) for each in codes))

    return rule


def _relu(given: Arguments) -> Expression:
    """Has the two formulas of a clamp."""
    codes = "{0} != {0} ? {0} : max({0}, T(0))", "{0} < 0 ? T(0) : {0}"
    return OneOf(tuple(_row(each)(given) for each in codes))


def _where(given: Arguments) -> Expression:
    require(given.array("condition").read.dtype == "bool")
    choices = (given.exact(name, given.dtype) for name in ("self", "other"))
    return Apply("{0} ? {1} : {2}", given.dtype, (given["condition"].read, *choices))


def _masked_fill(given: Arguments) -> Expression:
    require(given.array("mask").read.dtype == "bool")
    choices = scalar(given.any_number("value"), given.dtype), given.exact("self", given.dtype)
    return Apply("{0} ? {1} : {2}", given.dtype, (given["mask"].read, *choices))


def _threshold_backward(given: Arguments) -> Expression:
    dtype = given.common("grad_output", "self")
    require(dtype in FLOATS)
    operands = (given.narrow(name, dtype) for name in ("self", "grad_output", "threshold"))
    return computed("{0} <= {2} ? T(0) : {1}", dtype, *operands)


def _leaky_relu_backward(given: Arguments) -> Expression:
    given.ignore("self_is_result")
    return _row("{0} > 0 ? {1} : {1} * {2}", "self grad_output", "negative_slope")(given)


def _dropout_backward(given: Arguments) -> Expression:
    dtype = given.dtype
    require(dtype in FLOATS and given.array("mask").read.dtype == "bool")
    mask = cast(given["mask"].read, widened(dtype))
    operands = (given.wide(name, dtype) for name in ("grad_output", "scale"))
    return computed("{0} * {1} * {2}", dtype, mask, *operands)


def _by(name: str, rules: dict[object, Rule], default: Rule | None = None) -> Rule:
    def rule(given: Arguments) -> Expression:
        chosen = rules.get(given[name], default)
        require(chosen)
        assert chosen
        return chosen(given)

    return rule


def _lerp(given: Arguments) -> Expression:
    given.number("weight")
    code = "abs({2}) < T(0.5) ? fma({2}, {1} - {0}, {0}) : fma(-({1} - {0}), T(1) - {2}, {1})"
    return _row(code, "self end", "weight")(given)


def _extreme(function: str) -> Rule:
    plain = function + "({0}, {1})"
    with_nans = "{0} != {0} ? {0} : {1} != {1} ? {1} : " + plain
    comparison = "{0} " + (">" if function == "max" else "<") + " {1} ? {0} : {1}"
    return _row(with_nans, "self other", integers=comparison)


_TERNARY, _BACKWARD, _FROM_OUTPUT = "self tensor1 tensor2", "self grad_output", "output grad_output"
_FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh erf"
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

RULES: dict[str, Rule] = {
    "add": _sum("self", "other", 1),
    "sub": _sum("self", "other", -1),
    "rsub": _sum("other", "self", -1),
    "mul": _row("{0} * {1}", "self other", integers="uint64({0}) * uint64({1})"),
    "neg": _row("-{0}", integers="-uint64({0})"),
    "abs": _row("abs({0})", integers="{0} < 0 ? -uint64({0}) : uint64({0})"),
    "sqrt": _row("sqrt({0})"),
    "reciprocal": _row("T(1) / {0}"),
    **{name: _row(name + "({0})") for name in ("floor", "ceil", "trunc")},
    "round": _row("rint({0})"),
    **dict.fromkeys(
        ("sign", "sgn"), _row("(0 < {0}) - ({0} < 0)", integers="(0 < {0}) - ({0} < 0)")
    ),
    "isnan": _test("{0} != {0}", "self"),
    "logical_not": _test("!{0}", "self"),
    **{f"logical_{name}": _test(f"bool({{0}}) {s} bool({{1}})") for name, s in _BITWISE.items()},
    **{
        f"bitwise_{name}": _row(None, "self other", integers=f"{{0}} {symbol} {{1}}")
        for name, symbol in _BITWISE.items()
    },
    "bitwise_not": lambda given: _row(None, integers="!{0}" if given.dtype == "bool" else "~{0}")(
        given
    ),
    "where": _where,
    "masked_fill": _masked_fill,
    "div": _quotient,
    "pow": _power,
    "rsqrt": _row("rsqrt({0})"),
    **{name: _row(name + "({0})") for name in _FUNCTIONS.split()},
    **{name: _test(f"{{0}} {symbol} {{1}}") for name, symbol in _COMPARISONS.items()},
    "maximum": _extreme("max"),
    "minimum": _extreme("min"),
    "clamp": _clamp(("min", "max"), ("max", "min")),
    "clamp_min": _clamp(("min", "max")),
    "clamp_max": _clamp(("max", "min")),
    "addcmul": _by(
        "value",
        {1: _row("fma({1}, {2}, {0})", _TERNARY)},
        _row("fma({3}, {1} * {2}, {0})", _TERNARY, "value"),
    ),
    "addcdiv": _row("fma({3}, {1} / {2}, {0})", _TERNARY, "value"),
    "lerp": _lerp,
    "relu": _relu,
    "threshold_backward": _threshold_backward,
    "leaky_relu": _row("{0} > 0 ? {0} : {0} * {1}", "self", "negative_slope"),
    "leaky_relu_backward": _leaky_relu_backward,
    "hardtanh": _clamp(("min_val", "max"), ("max_val", "min")),
    "hardtanh_backward": _row(
        "{0} <= {2} || {0} >= {3} ? T(0) : {1}", _BACKWARD, "min_val max_val"
    ),
    "sigmoid": _row(_SIGMOID),
    "sigmoid_backward": _row("rounded({1} * rounded(T(1) - {0})) * {0}", _FROM_OUTPUT),
    "tanh_backward": _row(
        "{1} * fma(-{0}, {0}, T(1))",
        _FROM_OUTPUT,
        halves="{1} * rounded(T(1) - rounded({0} * {0}))",
    ),
    "silu": _row("{0} / (T(1) + exp(-{0}))"),
    "silu_backward": _row(f"{{1}} * {_SIGMOID} * fma({{0}}, T(1) - {_SIGMOID}, T(1))", _BACKWARD),
    "gelu": _by(
        "approximate",
        {
            "none": _row(f"{{0}} * T(0.5) * (T(1) + erf({{0}} * T({_SQRT_HALF})))"),
            "tanh": _row(f"T(0.5) * {{0}} * (T(1) + {_GELU_INNER})"),
        },
    ),
    "gelu_backward": _by(
        "approximate",
        {
            "none": _row(
                f"{{1}} * fma(T(0.5), T(1) + erf({{0}} * T({_SQRT_HALF})), "
                f"{{0}} * (exp(T(-0.5) * {{0}} * {{0}}) * T({_SQRT_2_OVER_PI / 2})))",
                _BACKWARD,
            ),
            "tanh": _row(
                f"{{1}} * fma(T(0.5), T(1) + {_GELU_INNER}, "
                f"T(0.5) * {{0}} * fma(-{_GELU_INNER}, {_GELU_INNER}, T(1)) * "
                f"(T({_SQRT_2_OVER_PI}) * fma(T(3) * T(0.044715), {{0}} * {{0}}, T(1))))",
                _BACKWARD,
            ),
        },
    ),
    "softplus": _row(
        "{0} * {1} > {2} ? {0} : log1p(exp({0} * {1})) / {1}", "self", "beta threshold"
    ),
    "softplus_backward": _row(
        "{0} * {2} > {3} ? {1} : {1} * exp({0} * {2}) / (exp({0} * {2}) + T(1))",
        _BACKWARD,
        "beta threshold",
    ),
    "mish": _row("{0} * tanh(log1p(exp({0})))"),
    "native_dropout_backward": _dropout_backward,
    **movement.ELEMENTWISE,
    **movement.REARRANGING,
    **reductions.RULES,
}
KEEP_THEIR_SHAPES = frozenset((*movement.REARRANGING, *reductions.RULES))
"""The rules whose operators cannot be repeated on arrays of another size."""
