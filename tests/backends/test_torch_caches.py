"""What PyTorch caches, and would free under a graph. These need a GPU."""

import gc

import pytest

import unigraph as ug
from unigraph.testing.programs import MIB

torch = pytest.importorskip("torch")

from unigraph_torch import dropout, plans, private, workspaces  # noqa: E402


@pytest.fixture
def gpu(choose):
    choose("torch")
    yield torch.device("cuda")
    torch.manual_seed(0)


@pytest.fixture
def cache(gpu):
    cache = torch.backends.cuda.cufft_plan_cache[0]
    limit = cache.max_size
    cache.clear()
    plans.cache_of.cache_clear()
    yield cache
    cache.max_size = limit
    cache.clear()


def signal(length):
    return torch.randn(length, dtype=torch.complex64, device="cuda")


def run_other_lengths():
    for length in range(200, 220):
        torch.fft.fft(signal(length))


def test_the_sentinel_shows_that_its_plan_is_gone(cache):
    backend = ug.get_backend()
    device = backend.device(0)
    tables = plans.tables_of_new_plan(device, backend.create_stream(0), 1319)
    assert tables and all(device.allocation_id(at) == tables[at] for at in tables)
    cache.clear()
    assert any(device.allocation_id(at) != tables[at] for at in tables)


@pytest.mark.parametrize("length", [131, 256])
@pytest.mark.parametrize("way", ["cleared", "full", "tiny"])
def test_graphed_survives_the_loss_of_its_plans(cache, length, way):
    cache.max_size = {"cleared": 4096, "full": 8, "tiny": 1}[way]
    fast = ug.graphed(lambda x: torch.fft.fft(x) * 2)
    for _ in range(3):
        for x in (signal(length) for _ in range(4)):
            assert torch.equal(fast(x), torch.fft.fft(x) * 2)
        cache.clear() if way == "cleared" else run_other_lengths()
    assert (fast.stats().captures, fast.stats().replays) == (3, 9)
    assert cache.max_size == {"cleared": 4096, "full": 9, "tiny": 2}[way]


@pytest.mark.parametrize("length", [131, 256])
def test_a_graph_whose_plan_is_gone_refuses_to_replay(cache, length):
    x = signal(length)
    expected = torch.fft.fft(x)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = torch.fft.fft(x)
    with ug.graph(ug.CUDAGraph()) as harmless:
        doubled = x * 2
    run_other_lengths()
    graph.replay()
    assert torch.equal(y, expected)
    cache.clear()
    run_other_lengths(), torch.fft.fft(x), torch.fft.fft(signal(77))  # as full as it was
    with pytest.raises(ug.GraphStateError, match="cuFFT plan"):
        graph.replay()
    harmless.replay()
    assert torch.equal(doubled, x * 2)


def lstm():
    torch.manual_seed(0)
    return torch.nn.LSTM(16, 16, 2, dropout=0.5, device="cuda"), torch.randn(5, 4, 16).cuda()


def test_a_request_to_reseed_is_seen_and_left_alone(gpu):
    (model, x), generator = lstm(), torch.cuda.default_generators[0]
    is_requested = private.rnn_reseed_getter(generator)
    assert is_requested() is True and dropout.current_buffer(generator) is None
    used = model(x)[0].grad_fn._saved_dropout_state
    state = dropout.get_state(generator)
    assert is_requested() is False
    assert dropout.current_buffer(generator).data_ptr() == used.data_ptr()
    assert dropout.get_state(generator) == state


def trained(wrap, between=lambda call, model, x: None, whole_step=True):
    """The losses of twelve steps, and what was wrapped."""
    model, x = lstm()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def forward(x):
        # The first dropout draws before the RNN does.
        return model(torch.nn.functional.dropout(x, 0.1))[0].square().mean()

    def step(x, forward=forward):
        optimizer.zero_grad()
        loss = forward(x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    wrapped, losses = wrap(step if whole_step else forward), []
    for call in range(12):
        between(call, model, x)
        losses.append((wrapped(x) if whole_step else step(x, wrapped)).item())
    return losses, wrapped


def seed(call, model, x):
    if call == 6:
        torch.manual_seed(0)


def set_the_same_state(call, model, x):
    if call == 6:
        torch.cuda.set_rng_state(torch.cuda.get_rng_state())


def let_another_call_reseed(call, model, x):
    if call == 6:
        set_the_same_state(call, model, x)
        model(x)


def call_eagerly_too(call, model, x):
    model(x)


def capture_something_else(call, model, x):
    fast = ug.graphed(lambda x: x + 1)
    fast(x), fast(x)
    assert fast.stats().replays == 1


@pytest.mark.parametrize("whole_step", [True, False], ids=["step", "forward"])
@pytest.mark.parametrize(
    "between",
    [None, seed, set_the_same_state, let_another_call_reseed, call_eagerly_too],
    ids=lambda each: getattr(each, "__name__", "plain"),
)
def test_an_lstm_with_dropout_trains_as_in_eager(gpu, between, whole_step):
    between = between or (lambda *_: None)
    losses, fast = trained(ug.graphed, between, whole_step)
    assert losses == trained(lambda function: function, between, whole_step)[0]
    assert fast.stats().replays >= 7


def test_other_captures_leave_an_lstm_alone(gpu):
    assert trained(lambda step: step, capture_something_else)[0] == trained(lambda step: step)[0]


def test_a_discarded_capture_of_an_lstm_leaves_no_trace(gpu):
    def with_a_read(step):
        return lambda x: torch.tensor(ug.to_numpy(step(x)).item())

    with pytest.warns(ug.UnigraphWarning, match="on the host"):
        losses, fast = trained(lambda step: ug.graphed(with_a_read(step)))
    assert losses == trained(with_a_read)[0] and fast.stats().eager_calls == 12


@torch.no_grad()
@pytest.mark.parametrize("options", [{"verify": 1}, {"optimize": True}], ids=str)
def test_a_trial_replay_of_an_lstm_is_undone(gpu, options):
    def results(wrap):
        model, x = lstm()
        function = wrap(lambda x: model(x)[0] + x.sin())
        return [function(x).tolist() for _ in range(5)], function

    ours, fast = results(lambda function: ug.graphed(function, **options))
    assert ours == results(lambda function: function)[0]
    assert fast.stats().captures == 1 and fast.stats().replays >= 4


@torch.no_grad()
def test_a_graph_keeps_its_dropout_state(gpu):
    model, x = lstm()
    expected = [model(x)[0] for _ in range(3)]
    model, x = lstm()
    model(x)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = model(x)[0]
    graph.replay()
    assert torch.equal(y, expected[1])
    size = dropout.current_buffer(torch.cuda.default_generators[0]).numel()
    torch.manual_seed(1)
    model(x)
    canaries = [torch.zeros(size, dtype=torch.uint8, device=gpu) for _ in range(32)]
    graph.replay()
    assert torch.equal(y, expected[2]) and not any(canary.any() for canary in canaries)


@torch.no_grad()
def test_a_failed_capture_gives_back_the_request_to_reseed(gpu):
    model, x = lstm()
    expected = model(x)[0]
    model, x = lstm()
    with pytest.raises(ug.CaptureError), ug.graph(ug.CUDAGraph()):
        model(x)
    assert torch.equal(model(x)[0], expected)


def captured_on(stream, way):
    """A graph of long, thin products, which were warmed up on the stream."""
    x, layer = torch.randn(64, 16384).cuda(), torch.nn.Linear(16384, 64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = layer(x) + x @ layer.weight.T
    torch.cuda.synchronize()
    with ug.graph(ug.CUDAGraph(), None, stream if way == "stream" else None) as graph:
        main = torch.cuda.current_stream()
        if way == "branch":
            stream.wait_stream(main)
        with torch.cuda.stream(stream):
            y = layer(x) + x @ layer.weight.T
        if way == "branch":
            main.wait_stream(stream)
    graph.retain((x, layer))
    graph.replay()
    assert torch.equal(y, expected)
    return graph, y, expected


def check_unharmed_or_refused(graph, y, expected, stream, is_in_pool):
    with torch.cuda.stream(stream):
        canaries = [torch.zeros(size, device="cuda") for size in [8 * MIB] * 4 + [MIB // 4] * 16]
    torch.cuda.synchronize()
    if is_in_pool:
        graph.replay()
    else:
        with pytest.raises(ug.GraphStateError, match="cuBLAS workspace"):
            graph.replay()
    assert torch.equal(y, expected) and not any(canary.any() for canary in canaries)


@torch.no_grad()
@pytest.mark.parametrize("way", ["stream", "branch"])
def test_a_workspace_of_the_users_stream_is_watched(gpu, way):
    stream = torch.cuda.Stream()
    for _ in range(2):
        graph, y, expected = captured_on(stream, way)
        # Later releases let a capture take its own stream's workspace from its pool.
        is_in_pool = way == "stream" and torch.__version__ >= "2.12"
        assert is_in_pool or workspaces._canaries[ug.get_backend().device(0)]
        torch._C._cuda_clearCublasWorkspaces()  # and the cache is not emptied
        check_unharmed_or_refused(graph, y, expected, stream, is_in_pool)


@torch.no_grad()
@pytest.mark.parametrize("way", ["stream", "branch"])
def test_a_workspace_that_is_outgrown(gpu, way):
    if not (size := getattr(torch.backends.cuda, "cublas_workspace_size", None)):
        pytest.skip("This release has no cublas_workspace_size")
    stream, usual = torch.cuda.Stream(), size()
    try:
        size(usual + MIB)
        graph, y, expected = captured_on(stream, way)
        size(2 * usual)
        with torch.cuda.stream(stream):
            y @ y
        check_unharmed_or_refused(graph, y, expected, stream, way == "stream")
    finally:
        size(usual)


def test_a_capture_makes_its_own_casts(gpu):
    layer, x = torch.nn.Linear(64, 64, device=gpu), torch.randn(8, 64, device=gpu)
    with torch.autocast("cuda"):
        expected = layer(x).detach()
        with ug.graph(ug.CUDAGraph()) as graph:
            y = layer(x).detach()
        assert torch.equal(layer(x), expected)
    with torch.no_grad():
        layer.weight.mul_(2)
    graph.replay()
    with torch.autocast("cuda"):
        assert torch.equal(y, layer(x))


def test_a_graph_keeps_its_compiled_kernels(gpu):
    pytest.importorskip("triton")
    x, compiled = torch.randn(256, device=gpu), torch.compile(lambda x: x.sin() * 2 + x)
    expected = compiled(x)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = compiled(x)
    del compiled
    torch.compiler.reset()
    torch._inductor.codecache.PyCodeCache.cache_clear()
    gc.collect()
    graph.replay()
    assert torch.equal(y, expected)
