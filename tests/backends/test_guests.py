"""PyTorch and CuPy inside a capture that another GPU backend leads."""

import gc
import os

import numpy as np
import pytest

import unigraph as ug
from unigraph.testing import BackendTests
from unigraph.testing.programs import (
    MIB,
    affine,
    check_capture_works,
    device_of,
    full,
    new_stream,
    on_thread,
    value_of,
)

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def torch(backend):
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("PyTorch has no GPU here.")
    module.zeros(1, device="cuda")
    with module.no_grad():
        yield module


@pytest.fixture
def cupy(backend):
    return pytest.importorskip("cupy")


@pytest.fixture(params=["torch", "cupy"])
def guest(request, backend):
    if request.param == backend.name:
        pytest.skip("It leads.")
    return request.getfixturevalue(request.param)


def lent(library, array):
    """Paddle 2.6 has no array protocol, and its stream does not wait for the others'."""
    return ug.asarray(array, backend=library.__name__)


def host(array):
    ug.synchronize()
    return ug.to_numpy(array)


def check_replays(function, make, calls=6, replays=5, **options):
    fast = ug.graphed(function, **({"fallback": "raise"} if replays else {}), **options)
    results = []
    for call in range(calls):
        given = make(call)
        ug.synchronize()
        results.append((fast(*given), host(expected := function(*given))))
        assert type(results[-1][0]) is type(expected)
    for ours, expected in results:
        np.testing.assert_array_equal(host(ours), expected)
    assert fast.stats().replays >= replays if replays else not fast.stats().replays
    return fast


def noise(library, seed):
    values = np.random.default_rng(seed).random((64, 64), "float32")
    return ug.asarray(values, backend=library.__name__)


class TestGuests(BackendTests):
    backends = ("torch", "cupy", "cuda", "paddle")

    def test_its_work_is_captured_by_hand(self, guest):
        x, out = full(1), full(0)
        view = lent(guest, out)
        (lent(guest, x) * 3 + 1).sum()
        with ug.graph(ug.CUDAGraph()) as graph:
            view[...] = lent(guest, affine(ug.empty(like=x), x, 2)) * 3 + 1
            y = affine(ug.empty(like=x), out, 10)
        assert value_of(out) == 0
        ug.copy(x, full(2))
        graph.replay()
        assert value_of(y) == 130

    def test_its_temporaries_are_not_handed_out_and_go_with_the_graph(self, backend, guest):
        x = ug.zeros(16 * MIB, backend=guest.__name__)
        (x + 1) * 2
        with ug.graph(ug.CUDAGraph()) as graph:
            temporary = (x + 1) * 2
            total, address = (temporary + 3).max(), ug.backend_of(x).layout(temporary).address
            del temporary
        canaries = [guest.zeros_like(x) for _ in range(6)]
        graph.replay()
        assert float(total) == 5 and not any(each.any() for each in canaries)
        assert 64 * MIB <= graph.pool().reserved_bytes <= 200 * MIB
        before = device_of(backend).allocation_id(address)
        del graph, total
        gc.collect()
        assert device_of(backend).allocation_id(address) != before

    @pytest.mark.parametrize("fails", [False, True])
    def test_nothing_of_its_state_is_left_changed(self, backend, torch, cupy, fails):
        def state():
            plans = cupy.fft.config.get_plan_cache()
            streams = torch.cuda.current_stream(), cupy.cuda.get_current_stream().ptr
            return (
                *(*streams, cupy.cuda.get_allocator(), plans.get_size(), plans.get_memsize()),
                torch.autograd.is_multithreading_enabled(),
                torch.backends.cuda.cufft_plan_cache.max_size,
            )

        a, b, graph = torch.ones(8, device="cuda"), cupy.ones(8, "f"), ug.CUDAGraph()
        a + 1, b + 1
        before, pool = state(), graph.pool()
        try:
            with ug.graph(graph):
                a + 1, b + 1
                assert on_thread(lambda: cupy.cuda.get_current_stream().ptr) == 0
                fails and a.sum().item()
        except ug.CaptureError:
            assert fails
        assert state() == before
        reserved = pool.reserved_bytes
        arrays = torch.ones(8 * MIB, device="cuda"), cupy.ones(8 * MIB), torch.rand_like(a)
        assert pool.reserved_bytes == reserved and all(float(each.sum()) for each in arrays)
        torch.cuda.empty_cache()
        check_capture_works()

    def test_a_graph_keeps_what_a_guests_kernels_need(self, backend, cupy):
        source = 'extern "C" __global__ void thrice(float* y) { y[threadIdx.x] *= 3; }'
        kernel, x = cupy.RawKernel(f"{source} // {backend.name}", "thrice"), noise(cupy, 0)

        def function():
            kernel((1,), (64,), (y := cupy.fft.irfft(cupy.fft.rfft(x.ravel()[:1319])),))
            return y

        expected = function().get()
        with ug.graph(ug.CUDAGraph()) as graph:
            y = function()
        kernel = None
        cupy.clear_memo(), cupy.fft.config.get_plan_cache().clear(), gc.collect()
        graph.replay()
        np.testing.assert_array_equal(host(y), expected)

    @pytest.mark.parametrize("optimize", [False, True])
    @pytest.mark.parametrize("owner", ["torch", "cupy"])
    def test_a_round_trip_replays(self, backend, torch, cupy, owner, optimize):
        layer = torch.nn.Linear(64, 64, device="cuda")

        def function(x):
            for _ in range(3):
                y = cupy.from_dlpack(layer(torch.as_tensor(x, device="cuda")) * 0.5 + 1)
                x = (torch.from_dlpack(cupy.sin(y) * 2 + y) - 1).tanh()
            return x if owner == "cupy" else cupy.asarray(x) * 2

        library = torch if owner == "torch" else cupy
        fast = check_replays(
            function, lambda n: [noise(library, n)], backend=backend.name, optimize=optimize
        )
        assert bool(fast.stats().fused) == optimize or backend.name in ("cuda", "paddle")

    def test_arguments_results_and_state_may_belong_to_either(self, backend, torch, cupy):
        class Model:
            def __init__(self):
                self.total, self.last = cupy.zeros((64, 64), "f"), noise(torch, 9)

            def __call__(self, a, b):
                self.total += cupy.asarray(a * self.last)
                self.last = torch.as_tensor(b * 2, device="cuda") + 1
                b += 1
                return a + 1, self.total * 2, torch.from_dlpack(b)

        ours, theirs = Model(), Model()
        fast = ug.graphed(ours, backend=backend.name, fallback="raise")
        for call in range(8):
            results = []
            for each in (fast, theirs):
                given = noise(torch, call), noise(cupy, call + 10)
                results.append([*each(*given), *given])
                assert results[-1][2].data_ptr() == given[1].data.ptr
            for one, other in zip(*results, strict=True):
                assert type(one) is type(other)
                np.testing.assert_array_equal(host(one), host(other))
        assert fast.stats().replays >= 4

    def test_a_replay_is_ordered_with_its_current_stream(self, backend, cupy):
        spin = cupy.RawKernel(
            'extern "C" __global__ void late(float* y) {'
            "for (long long t = clock64(); clock64() - t < 40000000;) {} *y += 1; }",
            "late",
        )
        x, fast = cupy.zeros(1, "f"), ug.graphed(lambda x: x * 2, backend=backend.name)
        for call in range(1, 9):
            with cupy.cuda.Stream(non_blocking=True) if call > 4 else cupy.cuda.Stream.null:
                spin((1,), (1,), (x,))
                assert float(fast(x)[0]) == 2 * call
        assert fast.stats().replays == 7

    def test_pytorchs_modes_and_modules_are_guarded(self, backend, torch, cupy):
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LeakyReLU()).cuda()

        def function(x):
            return cupy.from_dlpack(model(torch.from_dlpack(x)).float()) + 1

        fast, x = ug.graphed(function, backend=backend.name, fallback="raise"), noise(cupy, 0)
        for model[1].negative_slope, is_cast in ((0.1, False), (0.1, True), (0.5, True)):
            with torch.autocast("cuda", torch.bfloat16, is_cast):
                for _ in range(3):
                    np.testing.assert_array_equal(host(fast(x)), host(function(x)))
        assert fast.stats().replays == 6

    def test_forces_come_from_pytorchs_autograd(self, backend, torch, cupy):
        energy = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Tanh()).cuda()

        def function(x):
            with torch.enable_grad():
                position = torch.from_dlpack(x * 2).requires_grad_()
                (force,) = torch.autograd.grad(energy(position).sum(), position)
            return x - cupy.from_dlpack(force)

        check_replays(function, lambda n: [noise(cupy, n)], replays=4, backend=backend.name)

    @pytest.mark.filterwarnings("ignore::unigraph.UnigraphWarning")
    @pytest.mark.parametrize("effect", ["torch draws", "cupy draws", "generator", "backward"])
    def test_draws_and_gradients_are_eagers(self, backend, torch, cupy, effect):
        def results(wrap):
            torch.manual_seed(0), cupy.random.seed(0)
            generator = cupy.random.default_rng(0)
            weight = torch.ones(64, device="cuda", requires_grad=True)

            def function(x):
                if effect == "backward":
                    with torch.enable_grad():
                        weight.grad = None
                        (weight * torch.from_dlpack(x)).sum().backward()
                    return x + 1
                if effect == "torch draws":
                    return x + cupy.from_dlpack(torch.rand(64, device="cuda"))
                return x + (
                    generator.random(64) if effect == "generator" else cupy.random.beta(x, x)
                )

            fast, found = wrap(function), []
            for call in range(6):
                found.append(host(fast(noise(cupy, call))))
                found.append(weight.grad is None or host(weight.grad))
            return found, fast

        ours, fast = results(lambda each: ug.graphed(each, backend=backend.name, optimize=True))
        np.testing.assert_equal(ours, results(lambda each: each)[0])
        leads = backend.name == ("cupy" if effect == "cupy draws" else "torch")
        assert bool(fast.stats().replays) == (effect == "generator" or leads), fast.stats()

    @pytest.mark.filterwarnings("ignore::unigraph.UnigraphWarning")
    def test_a_changing_number_reaches_either_library(self, backend, torch, cupy):
        def function(x, dt):
            return cupy.from_dlpack(torch.from_dlpack(dt * x + x * dt) * dt) - dt

        fast, x = ug.graphed(function, backend=backend.name), noise(cupy, 0)
        for dt in (*np.linspace(0.1, 0.9, 9).tolist(), *[0.5] * 6):
            np.testing.assert_array_equal(host(fast(x, dt)), host(function(x, dt)))
        assert fast.stats().replays

    def test_a_replay_passes_verification(self, backend, torch, cupy):
        def function(x):
            return cupy.from_dlpack(torch.from_dlpack(x * 2).softmax(1)) + 1

        check_replays(function, lambda n: [noise(cupy, n)], backend=backend.name, verify=1)

    def test_a_triton_kernel(self, backend, torch, cupy):
        pytest.importorskip("triton")
        from with_triton import add_one

        def function(x):
            add_one[(1,)](torch.from_dlpack(y := x * 2), 4096)
            return y + 1

        check_replays(function, lambda n: [noise(cupy, n)], replays=3, backend=backend.name)

    def test_a_numba_kernel_on_the_current_stream(self, backend, cupy, monkeypatch):
        monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)  # Numba still asks for it
        cuda = pytest.importorskip("numba.cuda")

        @cuda.jit
        def twice(y):
            y[cuda.blockIdx.x, cuda.threadIdx.x] *= 2

        def function(x):
            stream = cuda.external_stream(ug.current_stream(backend="cupy").handle)
            twice[64, 64, stream](cuda.as_cuda_array(y := x + 1, sync=False))
            return y * 3

        # More calls than Numba's cache of launch settings holds.
        fast = check_replays(function, lambda n: [noise(cupy, n)], 200, 197, backend=backend.name)
        assert fast.stats().captures == 1

    def test_jax_runs_eagerly_and_says_so(self, backend, cupy):
        jax = pytest.importorskip("jax")
        sine = jax.jit(jax.numpy.sin)
        with pytest.warns(ug.UnigraphWarning, match="JAX|jax"):
            check_replays(
                lambda x: cupy.from_dlpack(sine(jax.dlpack.from_dlpack(x * 2))) + 1,
                lambda n: [noise(cupy, n)],
                replays=0,
                backend=backend.name,
            )

    def test_cupys_constants_are_uploaded_once(self, backend, cupy):
        from cupyx.scipy import ndimage

        def function(x):
            scales = cupy.array([1, 2, 3], "f")
            scales *= x[0, :3]  # each replay must find it as it was uploaded
            picked = x[:, :3] * cupy.asarray(np.arange(3.0), "f")
            return ndimage.gaussian_filter(x, 2)[:, :3] * scales + picked

        check_replays(function, lambda n: [noise(cupy, n)], replays=4, backend=backend.name)

    def test_a_loop_may_hold_both(self, backend, torch, cupy):
        def function(x, limit):
            def body(y):
                return cupy.from_dlpack(torch.from_dlpack(y * 2).tanh()) + y

            return ug.while_loop(lambda y: y.max() < limit, body, x, max_steps=20)

        def make(n):
            return noise(cupy, n), cupy.asarray(3.0 * n)

        check_replays(function, make, backend=backend.name)

    def test_an_eager_break_has_the_guest_on_its_stream(self, backend, guest):
        x, seen = ug.zeros(4, backend=guest.__name__), []
        x + 1
        with ug.graph(ug.CUDAGraph()) as graph:
            x += 1
            ug.eager(lambda: seen.append(float(x[0])))()
            x *= 2
        graph.replay(stream := new_stream(backend))
        backend.device(backend.current_device()).synchronize(stream.handle)
        assert (seen, float(x[0])) == ([1, 3], 6)

    def test_explain_finds_no_blocker_and_leaves_no_trace(self, backend, torch, cupy):
        total = cupy.zeros((64, 64), "f")

        def function(x):
            return torch.from_dlpack(cupy.add(total, cupy.from_dlpack(x * 2), out=total)) + 1

        report = ug.explain(ug.graphed(function, backend=backend.name), noise(torch, 0))
        assert not report.blockers and not host(total).any()


class TestUnderPytorch(BackendTests):
    backends = ("torch",)

    def test_a_branch_on_a_guests_result(self, torch, cupy):
        def function(x):
            y = torch.from_dlpack(cupy.sin(cupy.from_dlpack(x.add_(0))))
            return y * 2 if y[0, 0] > 0.4 else torch.from_dlpack(cupy.cos(cupy.from_dlpack(y)))

        check_replays(function, lambda n: [noise(torch, n)], calls=16, replays=10)

    def test_a_layer_whose_forward_and_backward_are_cupys(self, torch, cupy):
        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return torch.from_dlpack(cupy.sin(cupy.from_dlpack(x.detach())))

            @staticmethod
            def backward(context, gradient):
                x = cupy.from_dlpack(context.saved_tensors[0].detach())
                return gradient * torch.from_dlpack(cupy.cos(x))

        layer = torch.nn.Linear(64, 64, device="cuda")

        def forward(x):
            return Sine.apply(layer(x)) * 2

        fast = ug.graphed(forward, fallback="raise")
        with torch.enable_grad():
            for call in range(6):
                x = noise(torch, call)
                ours, theirs = (
                    torch.autograd.grad(f(x).sum(), layer.weight) for f in (fast, forward)
                )
                assert torch.equal(*ours, *theirs)
        assert fast.stats().replays >= 4 and fast.stats().backward_replays


class TestCupysLibraries(BackendTests):
    backends = ("cupy",)

    @pytest.fixture(params=["cuBLAS", "cuSPARSE", "cuSOLVER"])
    def product(self, request, cupy):
        from cupyx.scipy import sparse

        dense = noise(cupy, 7) + 8 * cupy.eye(64, dtype="f")
        matrix = sparse.csr_matrix(dense * (dense > 0.9)) if request.param == "cuSPARSE" else dense
        solves = request.param == "cuSOLVER"
        return lambda x: cupy.linalg.solve(matrix, x) if solves else matrix @ x

    def test_it_replays_as_written(self, cupy, product):
        check_replays(lambda x: product(x[0] * 2) + 1, lambda n: [noise(cupy, n)], 10, replays=4)

    def test_an_eager_break_keeps_the_rest_in_the_graph(self, cupy, product):
        call = ug.eager(product)
        check_replays(lambda x: call(x[0] * 2) + 1, lambda n: [noise(cupy, n)], replays=4)

    def test_pytorch_multiplies_in_the_graph(self, torch, cupy):
        matrix = torch.from_dlpack(noise(cupy, 7))
        fast = check_replays(
            lambda x: cupy.from_dlpack(matrix @ torch.from_dlpack(x * 2)) + 1,
            lambda n: [noise(cupy, n)],
        )
        assert "eager" not in {each.kind for each in ug.describe(fast).nodes}
