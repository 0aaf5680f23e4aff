"""Kernels that no operator watcher sees: compiled, Triton's, CuPy's, and the driver's."""

import pytest
import torch

import unigraph as ug
from twins import as_eager
from unigraph.testing.programs import device_of


def compiled_step(x, total):
    total.add_(x.sin())
    return torch.nn.functional.dropout(x.cos() * 2 + 1, 0.5)


def test_compiled_functions(device, rand, tmp_path):
    def program(wrap):
        torch.compiler.reset()
        backend = "inductor" if device.type == "cuda" else "aot_eager"
        fast = wrap(torch.compile(compiled_step, backend=backend))
        for _ in range(5):
            total = rand(64)
            yield fast(rand(64), total), total

    as_eager(program, replays=3)


def test_the_compiled_kernels_are_what_is_captured(gpu):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
    compiled = torch.compile(model.to(gpu))
    fast, x = ug.graphed(compiled), torch.randn(4, 8, device=gpu)
    assert all(torch.equal(fast(x), compiled(x)) for _ in range(4))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fast(x)
        torch.cuda.synchronize()
    assert any("triton" in event.name for event in profile.events())
    assert fast.stats().replays >= 3


def test_a_triton_kernel_that_writes_its_argument(gpu):
    from with_triton import add_one

    def program(wrap):
        fast = wrap(lambda x: add_one[(1,)](x, 64) and x * 2)
        for _ in range(4):
            x = torch.randn(64, device=gpu)
            yield fast(x), x

    as_eager(program, replays=3)


@torch.library.custom_op("unigraph_tests::sneaky", mutates_args=("x",))
def sneaky(x: torch.Tensor) -> None:
    x.add_(1)


def test_a_custom_operator(rand):
    def program(wrap):
        fast = wrap(lambda x: sneaky(x))
        for _ in range(4):
            fast(x := rand(3))
            yield x

    as_eager(program, replays=3)


def test_verify_catches_a_launch_on_the_default_stream(gpu):
    backend = ug.get_backend()

    def function(x):
        y = x + 1
        device_of(backend).zero(backend.layout(y[:4]).extent, 0)
        return y * 2

    fast = ug.graphed(function, verify=1)
    fast(torch.ones(8, device=gpu))
    with pytest.raises(ug.VerificationError, match="4 of 8"):
        fast(torch.ones(8, device=gpu))


@pytest.mark.parametrize("forked", [False, True])
def test_operators_on_a_side_stream(gpu, forked):
    side = torch.cuda.Stream()

    def function(x):
        main = torch.cuda.current_stream()
        forked and side.wait_stream(main)
        with torch.cuda.stream(side):
            x.add_(1)
        main.wait_stream(side)

    def program(wrap):
        fast, x = wrap(function), torch.zeros(4, device=gpu)
        for _ in range(4):
            torch.cuda.synchronize()
            fast(x)
            yield x

    as_eager(program, replays=3 * forked, fallback="silent")


def test_inside_pytorchs_own_capture(gpu):
    fast, x = ug.graphed(torch.neg), torch.ones(4, device=gpu)
    fast(x), fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    x += 1
    graph.replay()
    assert (y.tolist(), fast.stats().replays) == ([-2] * 4, 1)


def test_threads_share_a_model(gpu):
    from concurrent.futures import ThreadPoolExecutor

    model = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 3), torch.nn.Linear(30, 8)).to(gpu)
    fast = ug.graphed(model)
    inputs = torch.randn(8, 20, 2, 4, 32, device=gpu)
    expected = torch.stack([model(x) for x in inputs.flatten(0, 1)])
    torch.cuda.synchronize()

    def serve(batches):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            return torch.stack([fast(x) for x in batches]).cpu()

    with ThreadPoolExecutor(8) as threads:
        assert torch.equal(torch.cat(list(threads.map(serve, inputs))), expected.cpu())
    assert fast.stats().replays >= 150
