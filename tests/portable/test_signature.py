import pytest

from unigraph.portable.signature import read_signature


def read(source, name="k"):
    parameters = read_signature(source, name)
    return parameters and [each[1:] for each in parameters]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("const float* __restrict__ x", ("float32", True, True)),
        ("float const *x", ("float32", True, True)),
        ("float* const x", ("float32", True, False)),
        ("const double x[]", ("float64", True, True)),
        ("const float** x", (None, True, False)),
        ("unsigned long long", ("uint64", False, False)),
        ("const unsigned n", ("uint32", False, False)),
        ("std::size_t /* count, */ n", ("uint64", False, False)),
        ("long double x", (None, None, False)),
        ("Pair<int, float> p", (None, None, False)),
        ("real x", (None, None, False)),
    ],
)
def test_parameters(text, expected):
    assert read(f"__global__ void __launch_bounds__(256) k(\n{text}) {{}}") == [expected]


def test_other_functions_and_comments_are_passed_over():
    source = """
    // __global__ void k(double a) {}
    __global__ void k(int);
    __global__ void walk(float a) { k<<<1, 1>>>(1); }
    namespace n { template <int N> __global__ void k(int a) {} }
    """
    assert read(source, "n::k<3>") == [("int32", False, False)]


@pytest.mark.parametrize(
    "source",
    [
        "#if A\n__global__ void k(int a) {}\n#else\n__global__ void k(float a) {}\n#endif",
        "#define ARGS int a, int b\n__global__ void k(ARGS) {}",
        "template <class... T> __global__ void k(T... a) {}",
        "DECLARE(k)",
    ],
)
def test_doubt_gives_no_signature(source):
    assert read(source) is None


def test_a_redefined_type_is_unknown():
    assert read("#define float double\n__global__ void k(float a) {}") == [(None, None, False)]
