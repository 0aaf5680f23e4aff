"""CuPy programs with changing numbers, host reads, products, solvers and draws replay unedited."""

import gc
import math
import threading
import warnings

import numpy as np
import pytest

import unigraph as ug

cupy = pytest.importorskip("cupy")


@pytest.fixture(autouse=True)
def on_cupy(choose):
    choose("cupy")


def bits(value):
    if isinstance(value, tuple | list):
        return [bits(each) for each in value]
    if isinstance(value, cupy.ndarray | np.ndarray | np.generic):
        return type(value), value.shape, value.strides, value.dtype, cupy.asnumpy(value).tobytes()
    return type(value), repr(value)


def as_eager(program, replays, **options):
    """Compare all that `program(wrap)` yields, and return the stats of what it has wrapped."""
    wrapped = []

    def wrap(function):
        wrapped.append(ug.graphed(function, **options))
        return wrapped[-1]

    def run(wrapper):
        np.random.seed(0), cupy.random.seed(0)
        return [*map(bits, program(wrapper)), bits(cupy.random.rand(2))]

    assert run(wrap) == run(lambda function: function)
    stats = wrapped[0].stats()
    assert stats.replays >= replays if replays else not stats.replays, stats
    return stats


def array(*shape, dtype="float32"):
    values = np.random.randn(*shape) * 3
    return cupy.asarray(
        (values + 1j * values[::-1] if "complex" in dtype else values).astype(dtype)
    )


AXPY = cupy.RawKernel(
    """extern "C" __global__ void axpy(const float* x, float* y, float a, double b) {
        y[threadIdx.x] += a * x[threadIdx.x] + b;
    }""",
    "axpy",
)
SCALED = cupy.ElementwiseKernel("T x, T a", "T y", "y = a * x + T(float(blockDim.x))", "scaled")
FUSED = cupy.fuse(kernel_name="fused")(lambda x, a: a * x + 1)


def raw(x, dt):
    y = x.astype("float32") + 1
    AXPY((1,), (8,), (x.astype("float32"), y, cupy.float32(dt), dt / 2))
    return y


def stored(x, dt):
    y, z = x + 1, x * 2
    y[0], y[2:4] = math.sin(dt), dt
    z.fill(dt)
    return y, z


def in_place(x, dt):
    x *= dt
    x += dt * x[::-1]


FED = {
    "left": lambda x, dt: x + dt * x,
    "right": lambda x, dt: x * dt - x / dt,
    "arithmetic": lambda x, dt: dt / 6 * (x + 0.5 * dt**2 * x) + (1 - dt),
    "reflected": lambda x, dt: (dt - x, dt / x, dt**x),
    "power": lambda x, dt: abs(x) ** dt,
    "comparison": lambda x, dt: (x > dt, dt > x),
    "ufunc": lambda x, dt: (cupy.maximum(x, dt), cupy.add(x, dt, dtype="float64")),
    "where": lambda x, dt: cupy.where(x > 0, dt, x).clip(-dt, dt),
    "numpy's ufunc": lambda x, dt: np.multiply(x, dt) * np.exp(dt),
    "transposed": lambda x, dt: (x.reshape(2, 4).T * dt, x[::-2] * dt),
    "elementwise kernel": lambda x, dt: SCALED(x.astype("float64"), dt, block_size=4),
    "fused": lambda x, dt: FUSED(x, dt),
    "raw kernel": raw,
    "stores": stored,
    "in place": in_place,
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("name", FED)
def test_a_changing_number_needs_no_new_capture(name, dtype):
    def program(wrap):
        step = wrap(FED[name])
        for dt in (*(0.1 + each / 7 for each in range(20)), 0.5, 2.0):  # `**` has short cuts
            yield step(x := array(8, dtype=dtype), dt), x

    assert as_eager(program, replays=15).captures == 1


def test_an_integer_that_is_out_of_range_raises_as_in_eager():
    def program(wrap):
        total = cupy.zeros(8, "int8")

        @wrap
        def step(x, number):
            cupy.add(total, 1, out=total)
            return x + number

        for number in (*range(12), 300, 12, 13):
            try:
                yield step(array(8, dtype="int8"), number), total
            except OverflowError:
                yield total

    as_eager(program, replays=8)


def test_a_step_that_only_has_fed_operators_writes_its_state_once():
    def program(wrap):
        total = cupy.zeros(())

        @wrap
        def step(x, dt):
            cupy.add(total, dt, out=total)
            return x + 1 if x else x + 2

        for call in range(30):
            yield step(cupy.asarray(call % 3 == 0), 1 + call / 3), total

    as_eager(program, replays=15)


MASK = np.arange(8) % 3 == 0
READS = {
    "float": lambda x: (x + 1, float(x.sum())),
    "item": lambda x: x * (1 / abs(x).max().item()),
    "a time step": lambda x: x + 0.4 / float(abs(x).max()) * x,
    "int": lambda x: int((x > 0).sum()),
    "get": lambda x: (x * 2).get(),
    "asnumpy": lambda x: cupy.asnumpy(x.reshape(2, 4).T, order="F"),
    "text": lambda x: f"{x.sum():.3f} {x.max()}",
    "tolist": lambda x: (x * 2).tolist(),
    "a branch": lambda x: x * 2 if x.sum() > 0 else x - 1,
    "a branch on a float": lambda x: x * 2 if float(x.sum()) > 0 else x - 1,
    "a truth value": lambda x: x * 2 if cupy.maximum(x[:1], 0) else x - 1,
    "a mask": lambda x: x[cupy.asarray(MASK)] * 2,
    "a mask that moves": lambda x: x[x >= cupy.sort(x)[4]],
    "nonzero": lambda x: cupy.nonzero(x >= cupy.sort(x)[4]),
}


@pytest.mark.parametrize("name", READS)
def test_a_host_read_replays(name):
    def program(wrap):
        step = wrap(READS[name])
        yield from (step(array(8)) for _ in range(30))

    assert as_eager(program, replays=20).captures <= 3


def test_a_mask_whose_count_changes_takes_another_graph():
    def program(wrap):
        mask, state = cupy.asarray(MASK), array(8)

        @wrap
        def step(x):
            state[mask] += x[mask]
            return state[mask]

        for call in range(24):
            mask[1] = call // 3 % 2
            yield step(array(8)), state

    as_eager(program, replays=16)


def test_a_read_into_the_callers_array_runs_eagerly():
    def program(wrap):
        out = np.zeros(8, "float32")
        step = wrap(lambda x: (x * 2).get(out=out) is out)
        yield from ((step(array(8)), out.copy()) for _ in range(8))

    as_eager(program, replays=0, fallback="silent")


SHAPES = [
    ((64, 64), (64, 64)),
    ((33, 4099), (4099, 17)),
    ((16, 65536), (65536, 16)),
    ((512, 300), (300,)),
    ((300,), (300, 512)),
    ((5, 24, 40), (5, 40, 8)),
    ((3, 1, 24, 40), (2, 40, 8)),
]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "complex128"])
def test_dense_products_are_in_the_graph(dtype):
    def program(wrap):
        step = wrap(
            lambda a, b: (a @ b, cupy.dot(a.reshape(-1, a.shape[-1]), a.reshape(-1)[: a.shape[-1]]))
        )
        for shapes in SHAPES:
            yield from (step(*(array(*e, dtype=dtype) / 64 for e in shapes)) for _ in range(3))

    as_eager(program, replays=2 * len(SHAPES), fallback="raise")


def test_a_product_is_captured_by_hand():
    a, b = array(128, 128), array(128, 128)
    expected = a @ b
    with ug.graph(ug.CUDAGraph()) as graph:
        product = a @ b
    product.fill(0)
    graph.replay()
    assert bits(product) == bits(expected)


def test_a_long_product_outlives_the_thread_that_captured_it():
    a, b, fast = array(16, 65536), array(65536, 16), ug.graphed(lambda a, b: a @ b)
    (thread := threading.Thread(target=lambda: [fast(a, b) for _ in range(2)])).start()
    thread.join()
    gc.collect()
    canaries = [cupy.ones(1 << 20) for _ in range(8)]
    assert [bits(fast(a * n, b)) for n in (1, 2)] == [bits(a * n @ b) for n in (1, 2)]
    assert fast.stats().replays == 3 and all(each.all() for each in canaries)


def test_a_product_is_captured_in_a_loop():
    a = array(16, 16) / 16

    def program(wrap):
        step = wrap(lambda x: ug.while_loop(lambda x: abs(x).max() > 1e-3, lambda x: a @ x, x))
        yield from (step(array(16, 4)) for _ in range(4))

    as_eager(program, replays=3)


def laplacian(kind="csr"):
    from cupyx.scipy import sparse

    diagonals = [-cupy.ones(63), 2.5 * cupy.ones(64), -cupy.ones(63)]
    return sparse.diags(diagonals, [-1, 0, 1]).asformat(kind)


@pytest.mark.parametrize("shape", [(64,), (64, 3)])
def test_sparse_products_are_in_the_graph(shape):
    def program(wrap):
        matrix = laplacian()
        step = wrap(lambda x: x - 0.1 * (matrix @ x))
        for call in range(12):
            if call == 4:
                matrix.data *= 2
            if call == 8:
                matrix.data = matrix.data + 1
            yield step(array(*shape, dtype="float64"))

    as_eager(program, replays=8, fallback="raise")


SOLVERS = {
    "solve": lambda a: cupy.linalg.solve(a @ a.T + cupy.eye(8), a[0]) * 2,
    "two": lambda a: cupy.linalg.inv(a) @ cupy.linalg.cholesky(a @ a.T + cupy.eye(8)),
    "eigh": lambda a: cupy.linalg.eigh(a + a.T)[0] + 1,
    "svd": lambda a: tuple(cupy.linalg.svd(a + 1)),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_a_solver_is_an_eager_break(name):
    def program(wrap):
        step = wrap(SOLVERS[name])
        yield from (step(array(8, 8, dtype="float64")) for _ in range(12))

    as_eager(program, replays=8)


def test_an_iterative_solver_is_an_eager_break():
    from cupyx.scipy.sparse.linalg import cg

    def program(wrap):
        matrix = laplacian()

        @wrap
        def step(b):
            x, info = cg(matrix, b * 2, maxiter=3)
            return x + 1, info

        for call in range(16):
            if call == 8:
                matrix.data = matrix.data * 2
            yield step(array(64, dtype="float64") * (call != 12))

    as_eager(program, replays=11)


def test_a_solver_gets_the_matrix_that_the_call_has_assembled():
    from cupyx.scipy.sparse.linalg import cg

    def program(wrap):
        matrix, values = laplacian(), laplacian().data

        @wrap
        def step(b):
            matrix.data = values * (2 + abs(b[0]))
            return cg(matrix, b + 1)[0]

        yield from (step(array(64, dtype="float64")) for _ in range(10))

    as_eager(program, replays=0, fallback="silent")


def test_a_solver_whose_shapes_follow_the_data_runs_eagerly():
    def program(wrap):
        step = wrap(lambda a, b: cupy.linalg.lstsq(a, b, rcond=1e-6)[:2])
        for call in range(10):
            a = array(8, 3, dtype="float64")
            a[:, 0] *= call != 8
            yield step(a, array(8, dtype="float64"))

    as_eager(program, replays=0, fallback="silent")


def test_a_draw_whose_size_changes_has_a_graph_for_each_size():
    def program(wrap):
        step = wrap(lambda x, n: x[:1] + cupy.random.rand(n))
        yield from (step(array(8), n) for _ in range(8) for n in range(2, 7))

    as_eager(program, replays=15)


def test_a_random_state_that_each_call_makes_runs_eagerly():
    def program(wrap):
        step = wrap(lambda x: x + cupy.random.RandomState(0).rand(8))
        yield from (step(array(8)) for _ in range(8))

    as_eager(program, replays=0, fallback="silent")


DRAWS = {
    "rand": lambda random, x: x + random.rand(8),
    "randn": lambda random, x: x * random.randn(8, dtype="float32") + random.rand(8),
    "randint": lambda random, x: x[random.randint(0, 8, 4)],
    "beta": lambda random, x: random.beta(abs(x) + 1, 2.0),
    "permutation": lambda random, x: x[random.permutation(8)],
    "shuffle": lambda random, x: random.shuffle(x),
    "seeded": lambda random, x: random.seed(3) or x + random.rand(8),
}


@pytest.mark.parametrize("is_default", [True, False])
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_an_eager_break(name, is_default):
    def program(wrap):
        random = cupy.random if is_default else cupy.random.RandomState(1)
        step = wrap(lambda x: DRAWS[name](random, x))
        for call in range(12):
            if call == 8:
                random.seed(5)
            yield step(x := array(8)), x, random.rand(1)

    as_eager(program, replays=9)


def test_a_draw_may_shuffle_an_argument_that_the_graph_has_written():
    def program(wrap):
        @wrap
        def step(x):
            x += 1
            cupy.random.shuffle(x)
            return x * cupy.random.rand(8)

        for _ in range(12):
            yield step(x := array(8)), x

    as_eager(program, replays=9)


def test_draws_follow_a_default_state_that_is_replaced():
    def program(wrap):
        first = cupy.random.get_random_state()
        step = wrap(lambda x, scale: x + first.rand(8) + cupy.random.normal(0, scale, 8))
        for call in range(16):
            if call == 10:
                cupy.random.set_random_state(cupy.random.RandomState(7))
            yield step(array(8), 1 + call / 4)

    as_eager(program, replays=10)


def test_the_stand_ins_are_put_back_and_other_threads_pass_them():
    from cupy_backends.cuda.libs import cublas

    owners, x, seen = (cupy.ndarray, cupy.random.RandomState, cublas), array(4, 4), []
    before, begun, done = [dict(vars(each)) for each in owners], *(threading.Event() for _ in "ab")

    def elsewhere():
        begun.wait()
        seen.append((float((x @ x).sum()), cupy.random.RandomState(0).rand(2).tolist()))
        done.set()

    def step(x, fails):
        begun.set(), done.wait()
        if fails:
            raise KeyError
        return float((x @ x).sum())

    (thread := threading.Thread(target=elsewhere)).start()
    fast = ug.graphed(step, fallback="silent")
    with warnings.catch_warnings(), pytest.raises(KeyError):
        assert len({fast(x, False) for _ in range(8)}) == 1
        fast(x, True)
    thread.join()
    assert seen == [(step(x, False), cupy.random.RandomState(0).rand(2).tolist())]
    assert [dict(vars(each)) for each in owners] == before
