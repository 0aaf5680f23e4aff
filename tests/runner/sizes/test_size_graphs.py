"""Where most calls depend on the size, each size that comes again is captured from the listing."""

import pytest
import torch
from growing import WIDTH, Encoder

import unigraph as ug
from twins import as_eager, exactly
from unigraph.backend import give_way
from unigraph.runner.policy import thresholds

pytestmark = pytest.mark.paths("native", "python")
LENGTHS = [*range(2, 16)] * 3


def encoding(rand, around=lambda model: model, lengths=LENGTHS):
    def program(wrap):
        fast = wrap(around(Encoder().to(rand(1).device)))
        results = [fast(rand(2 + length % 2, length, WIDTH)) for length in lengths]
        yield from map(exactly, results)  # each keeps its values through later replays

    return program


def test_each_size_is_captured_at_its_second_call(rand):
    stats = as_eager(encoding(rand), replays=22)
    assert stats.captures == stats.graphs == 14


@pytest.mark.parametrize("room", [0, 600])
def test_sizes_take_turns_at_shared_executables(rand, monkeypatch, room):
    monkeypatch.setattr(thresholds, "MOST_INSTANTIATED", room)
    as_eager(encoding(rand, lengths=LENGTHS * 2), replays=60)


def test_an_updated_executable_has_the_kernels_of_its_size(gpu):
    """cuBLAS picks other kernels, tiles and clusters as the rows grow."""

    def program(wrap):
        layers = (torch.nn.Linear(*e) for _ in range(16) for e in ((512, 1024), (1024, 512)))
        fast = wrap(torch.nn.Sequential(*layers).to("cuda", torch.bfloat16))
        for rows in [*range(1, 3000, 97), 2, 5, 16, 33] * 4:
            yield fast(torch.randn(rows, 512, device="cuda", dtype=torch.bfloat16))

    as_eager(program, replays=90, fallback="raise")


def with_a_check(model):
    return lambda x: model(x if x.isfinite().all() else -x)


def with_views(model):
    def function(x):
        y = model(x)
        return y, y[1:].T, x[:, 1:], x, x.shape[1] * 2

    return function


def with_host_work_last(model):
    return lambda x: model(x)[:, [0, 2]] * x.sum().item()


def under_autocast(model):
    def function(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x)

    return function


def in_inference(model):
    return torch.inference_mode()(lambda x: model(x))


@pytest.mark.parametrize(
    "around", [with_a_check, with_views, with_host_work_last, under_autocast, in_inference]
)
def test_work_around_the_graph(rand, around):
    as_eager(encoding(rand, around), replays=22)


def test_a_branch_on_the_size(rand):
    around = lambda model: lambda x: model(x) + (x.shape[1] > 9)  # noqa: E731
    as_eager(encoding(rand, around, LENGTHS * 2), replays=50)


def test_results_share_memory_as_eagers_do(rand):
    fast = ug.graphed(with_views(Encoder().to(rand(1).device)))
    for length in LENGTHS:
        y, view, rest, same, _ = fast(x := rand(2, length, WIDTH))
        assert view.data_ptr() == y[1:].data_ptr() and rest.data_ptr() == x[:, 1:].data_ptr()
        assert same is x
    assert fast.stats().replays >= 22


def test_weights_that_change_under_the_callers_autocast(rand):
    def program(wrap):
        model = Encoder().to(rand(1).device)
        fast = wrap(model)
        for length in LENGTHS:
            with torch.autocast(rand(1).device.type, torch.bfloat16):
                yield model(x := rand(2, length, WIDTH)), fast(x)
            model.layers[0].both.weight.mul_(1.01)

    as_eager(program, replays=22)


def test_strided_and_unaligned_arguments(rand):
    def program(wrap):
        fast, whole = wrap(Encoder().to(rand(1).device)), rand(2, 20, WIDTH + 3)
        yield from (fast(whole[:, :n, at % 3 :][..., :WIDTH]) for at, n in enumerate(LENGTHS * 3))

    as_eager(program, replays=70)


def test_a_common_size_gets_a_graph_of_its_own(rand, monkeypatch):
    monkeypatch.setattr(thresholds, "REPLAYS_BEFORE_PROMOTION", 5)
    stats = as_eager(encoding(rand, lengths=[*range(2, 9), *[12] * 20]), replays=15)
    assert stats.graphs == 3  # the listing's first, that size's, and its signature's


def test_the_graphs_give_way_to_other_work(rand):
    model, batches = Encoder().to(rand(1).device), [rand(2, each, WIDTH) for each in LENGTHS]
    fast = ug.graphed(model)
    list(map(fast, batches))
    assert fast.stats().graphs and give_way(0) and not fast.stats().bytes
    assert all(torch.equal(fast(each), model(each)) for each in batches) and fast.stats().graphs


def test_a_capture_keeps_the_casts_that_the_caller_shares(rand):
    def program(wrap):
        device = rand(1).device
        helper = wrap(torch.no_grad()(Encoder().to(device)))
        layer = torch.nn.Linear(WIDTH, WIDTH).to(device)
        for length in LENGTHS:
            with torch.enable_grad(), torch.autocast(device.type, torch.bfloat16):
                y = layer(x := rand(2, length, WIDTH))
                loss = (layer(y) * helper(x)[:, None]).sum()
            yield torch.autograd.grad(loss, layer.weight)

    as_eager(program, replays=22)


@pytest.mark.parametrize("fallback", ["warn", "raise"])
@pytest.mark.parametrize("order", [sorted, list])
def test_each_size_that_came_twice_replays_after_freeze(rand, order, fallback):
    model, lengths = Encoder().to(rand(1).device), range(2, 20)
    fast = ug.graphed(model, fallback=fallback)
    for length in order([*lengths] * 2):
        fast(rand(2, length, WIDTH))
    if order is sorted:
        assert fast.stats().graphs == len(lengths)
    fast.freeze()
    batches = [rand(2, each, WIDTH) for each in lengths]
    for _ in range(3):
        before = fast.stats().replays
        assert all(torch.equal(fast(each), model(each)) for each in batches)
    assert fast.stats().replays == before + len(batches)
    with pytest.warns(ug.UnigraphWarning) if fallback == "warn" else pytest.raises(ug.CaptureError):
        fast(rand(2, 30, WIDTH))
