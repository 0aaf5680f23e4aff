"""One graph serves a call whose state grows, and what depends on the size runs as written."""

import copy
import gc
import linecache
import operator
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from growing import WIDTH, Cache, Decoder, decoding

import unigraph as ug
from twins import as_eager, exactly
from unigraph.collector import collector_paused

pytestmark = pytest.mark.paths("native", "python")


def decoder(rand, extra=None):
    return Decoder(extra).to(rand(1).device)


def with_extra(rand, extra, steps=24):
    def program(wrap):
        model = decoder(rand, extra)
        yield from decoding(rand, model, wrap(model), steps)

    return program


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"fallback": "raise"}, {"warmup": 3}])
def test_a_cache_object(rand, options):
    stats = as_eager(with_extra(rand, None), replays=14, **options)
    assert (stats.captures, stats.graphs, stats.calls) == (1, 1, 24)
    assert stats.bytes and bool(stats.fused) == ("optimize" in options)


def test_a_cache_that_is_passed_and_returned(rand):
    def program(wrap):
        model = decoder(rand)

        @wrap
        def step(x, past):
            cache = SimpleNamespace(keys=list(past))
            for at, layer in enumerate(model.layers):
                x = layer(x, lambda key, at=at: Cache.add(cache, at, key))
            return x, tuple(cache.keys), cache.keys[0].shape

        past, earlier = tuple(Cache(3, rand(1).device).keys), []
        for _ in range(20):
            x, past, shape = step(rand(1, 1, WIDTH), past)
            earlier.append(past)
            yield exactly((x, shape))
        yield earlier

    assert as_eager(program, replays=14).captures == 1


@pytest.mark.parametrize("kind", ["object", "list", "attribute"])
def test_a_cache_in_attributes(rand, kind):
    def program(wrap):
        model, own = decoder(rand), SimpleNamespace()
        own.cache = Cache(3, rand(1).device)
        own.keys, own.first = own.cache.keys.copy(), own.cache.keys[0]

        def add(at, key):
            if kind == "attribute" and not at:
                own.first = torch.cat((own.first, key), 1)
                return own.first
            return key if kind == "attribute" else Cache.add(own, at, key)

        @wrap
        def step(x):
            if kind == "object":
                return model(x, own.cache)
            for at, layer in enumerate(model.layers):
                x = layer(x, lambda key, at=at: add(at, key))
            return x

        for _ in range(36):
            yield step(rand(1, 1, WIDTH)), own.first, own.cache.seen, *own.keys

    as_eager(program, replays=16)


def test_two_conversations_in_turn_and_caches_that_are_cropped_or_copied(rand):
    def program(wrap):
        model = decoder(rand)
        fast, caches = wrap(model), [Cache(3, rand(1).device) for _ in range(2)]
        for at in range(40):
            if at == 25:
                caches[0].keys = [each[:, :4] for each in caches[0].keys]
            if at == 30:
                caches[1] = copy.deepcopy(caches[0])
            yield fast(rand(1, 1, WIDTH), caches[at % 2]), *caches[0].keys, *caches[1].keys

    assert as_eager(program, replays=29).captures == 1


def written_view(x, keys):
    y = x * 2
    y[..., : keys.shape[1] % WIDTH].add_(1)
    return y


def view_for_later(x, keys):
    wide = (x * 2).expand(1, keys.shape[1], WIDTH)
    y = (x + wide.sum(1)).sin().cos().tanh().exp()
    return y + (wide * y).mean(1)


def with_autocast(x, keys):
    with torch.autocast(x.device.type, torch.bfloat16):
        return x + (x @ keys.mT).sum() + x @ x.mT


def in_inference(x, keys):
    with torch.inference_mode():
        return x + keys.sum()


USES = {
    "arithmetic": lambda x, keys: x / (keys.shape[1] + 1) ** 0.5 - keys.numel() % 3,
    "a number on the left": lambda x, keys: keys.size(1) * x,
    "a branch": lambda x, keys: x + 1 if keys.shape[1] > 16 else x,
    "a slice that clips": lambda x, keys: x + keys[:, -15:].sum(1) + keys[:, 14:].sum(),
    "an index": lambda x, keys: x + keys[:, keys.shape[1] // 2],
    "arange": lambda x, keys: x + torch.arange(keys.shape[1], device=x.device).sum(),
    "a size first": lambda x, keys: x + keys.view(keys.shape[1], -1).mean(0),
    "a shape": lambda x, keys: x + keys.new_ones(keys.shape[:2] + (2,)).sum(),  # noqa: RUF005
    "isinstance": lambda x, keys: (
        x + isinstance(keys.shape[1], int) * isinstance(keys.shape, torch.Size)
    ),
    "max": lambda x, keys: x + max(keys.shape[1] - 15, 0),
    "a read": lambda x, keys: x + keys.sum().item() / 100,
    "a check": lambda x, keys: x + bool(keys.isfinite().all()),
    "a mask": lambda x, keys: x + keys[keys > 0].mean(),
    "an upload": lambda x, keys: x + torch.tensor([keys.shape[1]], device=x.device),
    "a written view": written_view,
    "a view for later": view_for_later,
    "autocast": with_autocast,
    "inference mode": in_inference,
}


@pytest.mark.parametrize("extra", USES.values(), ids=USES)
def test_uses_of_a_size(rand, extra):
    as_eager(with_extra(rand, extra, 32), replays=16)


def printing(x, keys):
    print(keys.shape)
    return x


def catching(x, keys):
    try:
        return x + keys.view(-1, 2 * WIDTH).sum()
    except RuntimeError:
        return x


EAGER = {
    "len": lambda x, keys: x + len(keys[0]),
    "range": lambda x, keys: x + sum(range(keys.shape[1])),
    "a loop": lambda x, keys: sum(keys.unbind(1), x),
    "type": lambda x, keys: x + (type(keys.shape[1]) is int),
    "text": lambda x, keys: x + len(str(keys.shape[1])),
    "draws": lambda x, keys: x + torch.rand_like(x),
    "an effect": printing,
    "an error that is caught": catching,
    "a stride": lambda x, keys: x + keys.stride(0),
}


@pytest.mark.parametrize("extra", EAGER.values(), ids=EAGER)
def test_what_no_listing_covers_is_still_eagers(rand, extra, capsys):
    stats = as_eager(with_extra(rand, extra), replays=0, fallback="silent")
    lines = capsys.readouterr().out.splitlines()
    assert stats.reasons and lines[: len(lines) // 2] == lines[len(lines) // 2 :]


def test_state_that_is_written_beside_a_growing_cache(rand):
    def program(wrap):
        total = rand(1, 1, WIDTH)
        model = decoder(rand, lambda x, keys: x + total.mul_(0.5).add_(x))
        yield from decoding(rand, model, wrap(model))
        yield total

    as_eager(program, replays=14)


def test_explain_lists_the_calls_between_segments(rand):
    cache = Cache(3, rand(1).device)
    keys = list(cache.keys)
    explanation = ug.explain(decoder(rand), rand(1, 1, WIDTH), cache)
    lines = [linecache.getline(each.file, each.line) for each in explanation.costs]
    assert not explanation.blockers and len(lines) == 2
    assert "torch.cat" in lines[0] and "calls cat outside" in explanation.costs[0].reason
    assert "softmax" in lines[1] and "softmax" in explanation.costs[1].reason
    assert cache.seen == 1 and all(map(operator.is_, cache.keys, keys))


def test_an_error_at_one_size_leaves_the_cache_as_eager_does(rand):
    def program(wrap):
        table = rand(1, 20, WIDTH)
        model = decoder(rand, lambda x, keys: x + table[:, keys.shape[1]])
        fast, cache = wrap(model), Cache(3, rand(1).device)
        for _ in range(22):
            try:
                yield fast(rand(1, 1, WIDTH), cache)
            except IndexError as error:
                yield str(error)
            yield cache.seen, *cache.keys

    as_eager(program, replays=8)


@pytest.mark.parametrize("change", ["weights", "replaced", "hook", "function"])
def test_a_change_of_state(rand, change):
    def program(wrap):
        model = decoder(rand)
        for at, step in enumerate(decoding(rand, model, wrap(model), 36)):
            yield step
            if at == 14 and change == "weights":
                model.layers[1].both.weight.mul_(2)
            elif at == 14 and change == "replaced":
                model.layers[1].both.weight = torch.nn.Parameter(rand(2 * WIDTH, WIDTH))
            elif at == 14 and change == "hook":
                model.layers[1].register_forward_hook(lambda module, args, result: result * 2)
            elif at == 14:
                model.extra = lambda x, keys: -x

    as_eager(program, replays=20)


def test_an_argument_that_is_also_state(rand):
    def program(wrap):
        model, special = decoder(rand), Cache(3, rand(1).device)
        fast = wrap(lambda x, cache: model(x, cache) * (1 + (cache is special)))
        yield from decoding(rand, model, fast, 16)
        yield fast(rand(1, 1, WIDTH), special), *special.keys

    as_eager(program, replays=5, fallback="silent")


def test_threads_decode_side_by_side(rand):
    model, tokens = decoder(rand), [rand(1, 1, WIDTH) for _ in range(40)]
    fast, results = ug.graphed(model), []
    expected = model.run(tokens)
    fast.run(tokens)
    run = torch.no_grad()(lambda: results.append(Decoder.run(fast, tokens)))
    threads = [threading.Thread(target=run) for _ in range(3)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert len(results) == 3 and all(torch.equal(each, expected) for each in results)
    assert fast.stats().replays >= 140


def test_freeze_and_clear(rand):
    model, tokens = decoder(rand), [rand(1, 1, WIDTH) for _ in range(16)]
    fast = ug.graphed(model)
    fast.run(tokens)
    before = fast.stats().replays
    fast.freeze()
    assert torch.equal(fast.run(tokens), model.run(tokens))
    assert fast.stats().replays >= before + 15
    fast.clear()
    assert (fast.stats().graphs, fast.stats().bytes) == (0, 0)


def test_no_cache_is_kept_alive(rand):
    model = decoder(rand)
    fast, cache, references = ug.graphed(model), Cache(3, rand(1).device), []
    for _ in range(16):
        fast(rand(1, 1, WIDTH), cache)
        references += map(weakref.ref, cache.keys)
    references.append(weakref.ref(cache))
    del cache
    gc.collect()
    assert fast.stats().replays and not any(each() is not None for each in references)


def test_a_model_goes_without_a_collection(rand):
    model = decoder(rand)
    fast, weight = ug.graphed(model), weakref.ref(model.layers[0].both.weight)
    fast.run([rand(1, 1, WIDTH) for _ in range(16)])
    gc.collect()
    with collector_paused():
        assert fast.stats().replays
        del model, fast
        assert weight() is None
