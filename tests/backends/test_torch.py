"""PyTorch's operators under the facade: on the GPU, and rehearsed on the host."""

import dataclasses
import gc
import sys
import threading
import warnings

import pytest

import unigraph as ug
from unigraph.backend import GpuGraph
from unigraph.capture import program
from unigraph.testing.programs import MIB, affine, captured, on_thread

torch = pytest.importorskip("torch")


@pytest.fixture
def gpu(choose):
    choose("torch")
    return torch.device("cuda")


def test_operators_are_recorded_at_fixed_addresses(torch_device):
    x, scale = torch.ones(4, 4, device=torch_device), 2
    with ug.graph(ug.CUDAGraph()) as graph:
        x.add_(1)
        y = (x.t() * scale)[1:].contiguous().view(-1)
        out = torch.empty(0, device=torch_device)
        torch.sum(x, 0, out=out)
    assert x.unique().tolist() == [1]
    old, x, scale = x, torch.zeros_like(x), 100
    graph.replay()
    graph.replay()
    assert (old.unique().tolist(), y.tolist(), out.tolist()) == ([3], [6] * 12, [12] * 4)


def test_kernels_and_operators_mix(torch_device):
    x = torch.ones(256, device=torch_device)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = affine(ug.empty(like=x), x + 1, 3).sqrt()
    graph.replay()
    assert torch.equal(y, torch.full_like(x, 6).sqrt())


def test_batch_norm_statistics_move_only_at_replay(torch_device):
    graphed, eager = (torch.nn.BatchNorm1d(3).to(torch_device) for _ in range(2))
    x = torch.randn(8, 3, device=torch_device)
    with torch.no_grad():
        eager(x)
        graph = captured(lambda: graphed(x))
    assert graphed.running_mean.tolist() == [0, 0, 0]
    graph.replay()
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("inference", [False, True])
def test_random_numbers_follow_eager(torch_device, inference):
    def draw():
        return torch.nn.functional.dropout(torch.rand(64, device=torch_device))

    def sequence(call):
        torch.manual_seed(1)
        numbers = [call().clone(), torch.rand(64, device=torch_device), call().clone()]
        torch.manual_seed(2)
        return torch.stack([*numbers, call()])

    expected = sequence(draw)
    torch.manual_seed(1)
    with torch.inference_mode(inference), ug.graph(ug.CUDAGraph()) as graph:
        y = draw()
    assert torch.equal(draw(), expected[0]), "the capture moved the generator"
    assert torch.equal(sequence(lambda: graph.replay() or y), expected)


@pytest.mark.parametrize("read", ["item", "tolist", "mask", "nonzero", "bool", "numpy"])
def test_a_host_read_fails_cleanly(torch_device, read):
    x = torch.ones(4, device=torch_device)
    line = sys._getframe().f_lineno + 2
    reads = {
        "item": lambda: x[0].item(),
        "tolist": lambda: x.tolist(),
        "mask": lambda: x[x > 0],
        "nonzero": lambda: x.nonzero(),
        "bool": lambda: bool(x.all()),
        "numpy": lambda: x.cpu().numpy(),
    }
    torch.manual_seed(3)
    expected = torch.rand(2, 4, device=torch_device), torch.rand(4, device=torch_device)
    torch.manual_seed(3)
    where = rf"test_torch\.py:{line + list(reads).index(read)}\b"
    with pytest.raises(ug.CaptureError, match=where), ug.graph(ug.CUDAGraph()):
        torch.rand(4, device=torch_device)
        reads[read]()
    assert torch.equal(torch.rand(2, 4, device=torch_device), expected[0])
    with ug.graph(ug.CUDAGraph()) as graph:
        y = torch.rand(4, device=torch_device)
    graph.replay()
    assert torch.equal(y, expected[1])


def test_temporaries_given_to_kernels_are_reused(torch_device):
    x = torch.ones(256, device=torch_device)
    with ug.graph(ug.CUDAGraph()) as graph:
        for _ in range(3):
            affine(x, torch.ones(16 * MIB, device=torch_device), 5)
    graph.replay()
    assert x[0].item() == 5
    assert graph.pool().reserved_bytes < 80 * MIB


def test_backward_is_captured_from_autograds_thread(torch_device):
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 3)
        backward = staticmethod(lambda ctx, dy: affine(ug.empty(like=dy), dy.contiguous(), 3))

    x = torch.ones(256, device=torch_device, requires_grad=True)
    with ug.graph(ug.CUDAGraph()) as graph:
        (gradient,) = torch.autograd.grad(Triple.apply(x).square().sum(), x)
    x.data.fill_(2)
    graph.replay()
    assert gradient.unique().tolist() == [36]


def llama(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=1000,
    )
    model = transformers.LlamaForCausalLM(config).to(device).eval()
    mask = torch.ones(2, 1, 16, 16, dtype=torch.bool, device=device).tril()
    return (
        lambda ids: model(ids, attention_mask=mask, use_cache=False).logits,
        lambda: torch.randint(1000, (2, 16), device=device),
    )


def resnet(device):
    model = pytest.importorskip("torchvision").models.resnet50().to(device).eval()
    return model, lambda: torch.randn(2, 3, 224, 224, device=device)


@pytest.mark.parametrize("build", [llama, resnet])
@torch.no_grad()
def test_real_models_equal_eager(torch_device, build, tmp_path):
    model, sample = build(torch_device)
    x = sample()
    model(x)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = model(x)
    for _ in range(3):
        ug.copy(x, sample())
        graph.replay()
        assert torch.equal(y, model(x))
    dot = graph.debug_dump(tmp_path / "model.dot").read_text()
    assert dot.count("->") > 100
    assert '"_ZN2at' not in dot


@pytest.mark.parametrize("own_stream", [False, True])
def test_dropping_one_matmul_graph_spares_the_other(gpu, own_stream):
    a, b = torch.randn(64, 65536, device=gpu), torch.randn(65536, 64, device=gpu)
    stream = torch.cuda.Stream() if own_stream else None
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = a @ b
    graphs = []
    for _ in range(2):
        with ug.graph(ug.CUDAGraph(), stream=stream) as graph:
            graphs.append((graph, a @ b))
    del graph, graphs[0]
    gc.collect()
    torch.cuda.empty_cache()
    canaries = [torch.zeros(8 * MIB, device=gpu) for _ in range(8)]
    graphs[0][0].replay()
    assert torch.equal(graphs[0][1], expected)
    assert not any(canary.any() for canary in canaries)


def products(device):
    """Long, thin products, which cuBLAS and cuBLASLt split through their workspaces."""
    x, layer = torch.randn(64, 16384, device=device), torch.nn.Linear(16384, 64, device=device)
    return x, layer, lambda x: layer(x) + x @ layer.weight.T


def free_workspaces(device):
    """As reduce-overhead does when it records. Gives tensors that take over their memory."""
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    return [torch.zeros(size, device=device) for size in [8 * MIB] * 16 + [MIB // 4] * 64]


@torch.no_grad()
def test_a_graph_whose_workspace_is_freed_refuses_to_replay(gpu):
    x, _, work = products(gpu)
    expected = work(x)
    free_workspaces(gpu)
    captured(lambda: work(x))  # the next pool gets this one's stream, and so its workspaces
    with ug.graph(ug.CUDAGraph()) as graph:
        work(x)
    harmless = captured(lambda: affine(torch.empty_like(x), x), pool=graph.pool())
    graph.replay()
    canaries = free_workspaces(gpu)
    try:
        graph.replay()
    except ug.GraphStateError as error:
        assert "cuBLAS workspace" in str(error)
    else:  # later releases leave no workspace behind
        assert torch.__version__ >= "2.12"
    harmless.replay()
    graph.reset()
    with ug.graph(graph):
        y = work(x)
    graph.replay()
    assert torch.equal(y, expected) and not any(canary.any() for canary in canaries)


@pytest.mark.parametrize("way", ["plain", "frozen", "optimize", "gradients"])
def test_graphed_survives_the_loss_of_its_workspaces(gpu, way):
    x, layer, work = products(gpu)
    fast = ug.graphed(work, optimize=way == "optimize", fallback="silent")
    x.requires_grad_(way == "gradients")

    def call(function):
        with torch.set_grad_enabled(x.requires_grad):
            y = function(x)
            if x.requires_grad:
                return torch.autograd.grad(y.square().sum(), (x, layer.weight))
            return y

    expected = call(work)
    for _ in range(2):  # the second pool gets the first one's streams
        fast.clear()
        gc.collect()
        for _ in range(4):
            call(fast)
    if way == "frozen":
        fast.freeze()
        call(fast)
    replays, canaries = fast.stats().replays, free_workspaces(gpu)
    for _ in range(3):
        torch.testing.assert_close(call(fast), expected, rtol=0, atol=0)
    assert not any(canary.any() for canary in canaries)
    assert replays >= 6 and (way == "frozen" or fast.stats().replays == replays + 3)


def test_a_stream_without_a_workspace_is_not_searched(gpu, monkeypatch):
    x, stream = torch.ones(256, device=gpu), ug.get_backend().create_stream(0)

    def capture(pool=None):
        with ug.graph(ug.CUDAGraph(), pool, stream) as graph:
            return graph, x + 1

    shared = ug.graph_pool_handle()
    _outliving = [capture(shared)[1], capture(shared)[1]]
    del shared
    monkeypatch.delattr(GpuGraph, "argument_words")
    graph, y = capture()
    graph.replay()
    assert y[0].item() == 2


def test_a_hazard_is_asked_before_each_replay(torch_device, monkeypatch):
    causes, made = [None], program.Segment.__init__

    def with_hazard(segment, recorded):
        born = len(causes)
        hazard = lambda: next(iter(causes[born:]), None)  # noqa: E731
        made(segment, dataclasses.replace(recorded, hazard=hazard))

    monkeypatch.setattr(program.Segment, "__init__", with_hazard)
    x, fast = torch.zeros(4, device=torch_device), ug.graphed(lambda x: x + 1)
    graph = captured(lambda: x.add_(1))
    graph.replay()
    assert [fast(x)[0].item() for _ in range(4)] == [2] * 4
    causes.append("Its memory is gone")
    with pytest.raises(ug.GraphStateError, match=r"memory is gone\. Call reset"):
        graph.replay()
    assert [fast(x)[0].item() for _ in range(2)] == [2] * 2
    stats = fast.stats()
    assert (stats.captures, stats.replays) == (2, 5) and "memory is gone" in str(stats.reasons)


def test_another_thread_pins_memory_during_a_capture(gpu):
    x, stop, pinned = torch.zeros(4, device=gpu), threading.Event(), []

    def pin():
        while not stop.is_set() and len(pinned) < 2000:
            pinned.append(torch.empty(1 << 14, pin_memory=True))

    thread = threading.Thread(target=pin)
    with ug.graph(ug.CUDAGraph(mode="thread_local")) as graph:
        thread.start()
        while len(pinned) < 20 and thread.is_alive():
            stop.wait(0.001)
        x.add_(1)
    stop.set()
    thread.join()
    graph.replay()
    assert (len(pinned) >= 20, x[0].item()) == (True, 1)


def test_small_captures_do_not_flush_the_cache(gpu, monkeypatch):
    x = torch.zeros(4, device=gpu)
    gc.collect()  # the pools of earlier tests count towards a flush
    monkeypatch.setattr("unigraph_torch.memory._stranded", 0)
    torch.cuda.empty_cache()
    address = torch.empty(50 * MIB, device=gpu).data_ptr()
    for _ in range(200):
        captured(lambda: x.add_(1)).replay()
    assert any(each["address"] == address for each in torch.cuda.memory_snapshot())


def test_random_graphs_on_two_streams_draw_different_numbers(gpu):
    def capture():
        with ug.graph(ug.CUDAGraph()) as graph:
            torch.cuda._sleep(20_000_000)
            return graph, torch.rand(64, device=gpu)

    pairs = [capture(), capture()]
    torch.manual_seed(4)
    expected = [torch.rand(64, device=gpu) for _ in pairs]
    torch.manual_seed(4)
    for graph, _ in pairs:
        graph.replay(torch.cuda.Stream())
    torch.cuda.synchronize()
    assert torch.equal(torch.stack([y for _, y in pairs]), torch.stack(expected))


def test_replace_input_ptrs_reaches_operators(gpu):
    old, new = torch.ones(1024, device=gpu), torch.full((1024,), 2.0, device=gpu)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = old * 3
    graph.replace_input_ptrs([old.data_ptr()], [new.data_ptr()])
    graph.replay()
    assert y.unique().tolist() == [6]
    with ug.graph(ug.CUDAGraph()) as graph:
        y = old[:512] + old[512:]
    with pytest.raises(ug.UnsupportedError, match="view"):
        graph.replace_input_ptrs(old, new)


def test_pytorchs_own_capture_is_unharmed(gpu):
    x = torch.zeros(4, device=gpu)
    ours = captured(lambda: x.add_(torch.ones(32 * MIB, device=gpu)[:4]))
    ours.replay()
    theirs = torch.cuda.CUDAGraph()
    with torch.cuda.graph(theirs):
        for call in (ours.replay, ug.CUDAGraph().capture_begin):
            with pytest.raises(ug.GraphStateError):
                call()
        with warnings.catch_warnings(action="error"):
            ours.reset()
        x.add_(10)
    theirs.replay()
    assert x[0].item() == 11


def test_a_new_thread_can_replay_first(gpu):
    x = torch.zeros(4, device=gpu)
    on_thread(captured(lambda: x.add_(1)).replay)
    assert x[0].item() == 1


def test_bfloat16_and_foreign_arrays(gpu):
    x = torch.arange(8, device=gpu, dtype=torch.bfloat16)
    shared = ug.asarray(x[::2], backend="cuda")
    assert torch.equal(torch.from_dlpack(shared), x[::2])
    assert ug.asarray(shared).data_ptr() == x.data_ptr()
    with pytest.raises(TypeError, match="float32"):
        ug.to_numpy(x)


def test_a_tensors_footprint_is_found():
    """Without it guards are still right, and several times slower."""
    from unigraph_torch import footprint

    weight, plain = torch.nn.Parameter(torch.ones(2, 3)), torch.ones(2)
    assert footprint.footprint_of(weight) and not footprint.footprint_of(weight[0])
    assert footprint.of_hooks(weight, "_backward_hooks")
    for find in (footprint.of_missing_gradient, footprint.flag_offsets):
        assert find(plain) and not find(weight)
