import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from unigraph.fusion.indices import Variable, digit, index_of, weighted_sum

A, B = index_of(Variable("a", 12)), index_of(Variable("b", 4))
SIZES = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16])
TREES = st.recursive(
    st.sampled_from([(A, "a"), (B, "b")]),
    lambda inner: (
        st.builds(
            lambda x, d, n: (digit(x[0], d, n), f"(({x[1]}) // {d} % {n})"), inner, SIZES, SIZES
        )
        | st.builds(
            lambda x, m, y, n, c: (
                weighted_sum([(x[0], m), (y[0], n)], c),
                f"({x[1]} * {m} + {y[1]} * {n} + {c})",
            ),
            *(inner, SIZES, inner, SIZES, st.sampled_from([0, 0, 1, 4, 9])),
        )
    ),
    max_leaves=6,
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(TREES)
def test_simplifying_keeps_each_value(tree):
    index, plain = tree
    pair = eval(f"lambda a, b: ({str(index).replace('/', '//')}, {plain})")
    for a, b in itertools.product(range(12), range(4)):
        simplified, expected = pair(a, b)
        assert simplified == expected <= index.largest


def test_the_axes_of_a_dense_array_collapse():
    element = weighted_sum([(A, 4), (B, 1)])
    for inner, middle, outer in ((8, 3, 2), (2, 4, 6), (3, 4, 4)):
        axes = (1, inner), (inner, middle), (inner * middle, outer)
        assert weighted_sum((digit(element, *each), each[0]) for each in axes) == element
