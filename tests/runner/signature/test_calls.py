"""Arguments and results as people write them."""

import collections
import copy
import dataclasses
import gc
import inspect
import pickle
import weakref

import pytest
import torch

import unigraph as ug
from twins import as_eager

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: torch.Tensor
    extra: dict


@ug.graphed(warmup=2)
def scaled(x: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
    """Scales."""
    return x * factor


def test_a_decorator_keeps_the_functions_face(rand):
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Scales.")
    assert list(inspect.signature(scaled).parameters) == ["x", "factor"]
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    scaled.clear()
    before, x = scaled.stats().replays, rand(3)
    assert all(torch.equal(scaled(x, factor=3), x * 3) for _ in range(4))
    assert scaled.stats().replays - before == 2


def test_a_method_has_a_graph_for_each_live_object(rand):
    @dataclasses.dataclass
    class Model:
        weight: torch.Tensor

        @ug.graphed
        def apply(self, x):
            return self.weight * x

    x, models = rand(3), [Model(rand(3)), Model(rand(3))]
    for _ in range(3):
        assert all(torch.equal(each.apply(x), each.weight * x) for each in models)
    assert (models[0].apply.stats().graphs, Model.apply.stats().replays) == (2, 4)
    held = weakref.ref(models.pop().weight)
    gc.collect()
    assert (held(), Model.apply.stats().graphs) == (None, 1)


def test_a_wrapped_module_is_still_the_module(device, rand):
    layer = torch.nn.Linear(3, 3)
    fast = ug.graphed(layer).to(device).eval()
    parent = torch.nn.Sequential(fast, torch.nn.ReLU())
    fast.note = "mine"
    assert (layer.note, layer.training, fast.in_features) == ("mine", False, 3)
    assert list(fast.state_dict()) == ["weight", "bias"]
    assert list(parent.state_dict()) == ["0.weight", "0.bias"]
    x = rand(2, 3)
    for model in (parent, copy.deepcopy(parent), pickle.loads(pickle.dumps(parent))):
        assert all(torch.equal(model(x), layer(x).relu()) for _ in range(3))
        assert model[0].stats().replays == 2
    assert len(ug.graphed(parent)) == 2


def test_nested_arguments_and_results(rand):
    def function(batch, pair, *more, **named):
        total = batch.x + batch.extra["y"][0] * pair.right + more[0] + named["z"]
        order = collections.OrderedDict(b=total, a=None)
        return Batch(total * 2, order), Pair(total.max(0), [total.shape, total.dtype, "text"])

    fast = ug.graphed(function)
    calls = [
        ((Batch(rand(3), {"y": [rand(3)]}), Pair(None, 2), rand(3)), rand(3)) for _ in range(4)
    ]
    results = [fast(*args, z=z) for args, z in calls]
    assert [repr(each) for each in results] == [repr(function(*args, z=z)) for args, z in calls]
    assert fast.stats().replays == 3


def test_model_outputs_and_their_caches(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=2, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).to(device).eval()
    fast = ug.graphed(model)
    mask = torch.ones(1, 1, 4, 4, dtype=torch.bool, device=device).tril()
    inputs = [torch.randint(50, (1, 4), device=device) for _ in range(5)]
    for ids, got in [(ids, fast(ids, attention_mask=mask)) for ids in inputs]:
        want = model(ids, attention_mask=mask)
        assert type(got) is type(want)
        assert got["logits"] is got.logits is got[0]
        assert torch.equal(got.logits, want.logits)
        assert torch.equal(got.past_key_values.layers[1].keys, want.past_key_values.layers[1].keys)
    assert fast.stats().replays >= 3


VIEWS = {
    "transposed": lambda x: x.t(),
    "sliced": lambda x: x[1:, ::2],
    "expanded": lambda x: x[:1].expand(5, 6),
    "misaligned": lambda x: x.view(-1)[1:],
    "windows": lambda x: x.view(-1).unfold(0, 4, 2),
    "empty": lambda x: x[:0],
    "scalar": lambda x: x[1, 1],
    "bytes": lambda x: x.view(torch.uint8)[:, 3:],
    "half": lambda x: x.bfloat16()[:, 1],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_layout(rand, view):
    def program(wrap):
        fast = wrap(lambda x: (x + x, x.sum(), x.stride(), x.is_contiguous(), x.data_ptr() % 16))
        for _ in range(3):
            result = fast(view(rand(4, 6)))
            yield result, result[0].stride()

    as_eager(program, replays=2)


def test_results_alias_as_in_eager(rand):
    def program(wrap):
        state = rand(4, 4)

        def function(x):
            y = x * 2
            return x, x[1:], state, state.t(), y, y, y[0], y.view(torch.int32), y[0].expand(2, 4)

        fast = wrap(function)
        for _ in range(4):
            x = rand(4, 4)
            same, tail, own, turned, y, again, *views = fast(x)
            assert same is x and own is state and again is y
            tail += 1
            turned += 1
            y += 1
            yield x, state, [each.clone() for each in views]

    as_eager(program, replays=3)


def test_overlapping_arguments_are_keyed_by_their_offset(rand):
    def program(wrap):
        fast = wrap(lambda a, b: a.add_(1).sum() + b.sum())
        for offset in [4, 8, 16, 0] * 3:
            base = rand(32)
            yield fast(base[:12], base[offset : offset + 12]), base

    as_eager(program, replays=8)


def test_a_write_reaches_autograd(device, rand):
    fast = ug.graphed(lambda x, y: x.add_(y))
    for _ in range(3):
        x, y = rand(3), rand(3)
        fast(x, y)
        assert (x._version, y._version) == (1, 0)
    assert fast.stats().replays == 2


def test_parameters_are_used_in_place(rand):
    weight = torch.nn.Parameter(rand(3))
    fast = ug.graphed(lambda w: (w * 2, w.data_ptr()))
    for _ in range(3):
        doubled, address = fast(weight.add_(1))
        assert (torch.equal(doubled, weight * 2), address) == (True, weight.data_ptr())
    assert fast.stats().replays == 2


def test_inference_mode_comes_and_goes(rand):
    def program(wrap):
        fast = wrap(lambda x: x.mul_(2) + torch.rand_like(x))
        for inference in (True, False) * 3:
            with torch.inference_mode(inference), torch.no_grad():
                y = fast(rand(3))
                yield y.tolist(), y.is_inference()

    as_eager(program, replays=4)


def test_under_vmap_the_function_itself_runs(rand):
    fast, x = ug.graphed(lambda x: x.sum(), fallback="silent"), rand(4, 3)
    for _ in range(3):
        fast(x[0])
    assert torch.equal(torch.vmap(fast)(x), x.sum(1))
    assert fast.stats().replays == 2


@pytest.mark.paths("native")
@pytest.mark.parametrize(
    "options",
    [
        {"warmup": -1},
        {"warmup": 1.5},
        {"outputs": "mine"},
        {"static": ("y",)},
        {"static": 3},
        {"buckets": [1, 2]},
        {"buckets": ug.Buckets([1], args="y")},
        {"buckets": ug.Buckets([1], args="x"), "static": "x"},
        {"max_graphs": 0},
        {"max_bytes": 0},
        {"fallback": "ignore"},
        {"verify": -1},
        {"rtol": -1},
        {"on_verify": print},
        {"pool": 3},
        {"mode": "strict"},
        {"backend": "troch"},
        {"warm_up": 1},
    ],
    ids=str,
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ValueError, match=r"\. "):
        ug.graphed(lambda x: x, **options)


@pytest.mark.parametrize("verify", [0, 1])
def test_composite_operators_in_inference_mode(rand, verify):
    def function(x, mean, variance):
        y = x.t().contiguous().double().t().reshape(-1)
        return y, torch.nn.functional.batch_norm(x, mean, variance, training=True)

    def program(wrap):
        fast = wrap(function)
        with torch.inference_mode():
            mean, variance = rand(3), rand(3).abs()
            yield [fast(rand(4, 3), mean, variance) for _ in range(4)], mean

    as_eager(program, replays=3, verify=verify)


def test_a_modules_own_methods_win(rand):
    class Memory(torch.nn.Module):
        total = rand(3)

        def clear(self):
            self.total.zero_()

        def forward(self, x):
            return self.total.add_(x).clone()

    fast, x = ug.graphed(Memory()), rand(3)
    fast(x), fast(x), fast.clear()
    assert (torch.equal(fast(x), x), fast.stats().graphs) == (True, 1)
    ug.Graphed.clear(fast)
    assert fast.stats().graphs == 0


def test_a_forward_can_be_graphed_in_place(device, rand):
    def program(wrap):
        layer = torch.nn.Linear(3, 3).to(device)
        layer.forward = wrap(layer.forward)
        yield [layer(rand(3)) for _ in range(3)]

    as_eager(program, replays=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.float64])
def test_single_elements_share_a_graph_wherever_they_lie(rand, path, dtype):
    def program(wrap):
        fast, steps = wrap(lambda x, t: x * t.add_(1)), (rand(20) * 9).to(dtype)
        yield [fast(rand(4), t) for t in steps], steps

    stats = as_eager(program, replays=19)
    assert stats.graphs == 1 and stats.native_replays == (path != "python") * 18
