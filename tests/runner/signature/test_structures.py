"""Objects that are new at each call, or for each run of calls, and edits to arguments."""

import pytest

import unigraph as ug
from twins import as_eager, batches, exactly, replays


class Cache:
    def __init__(self, rand):
        self.layers, self.length = [Layer(rand), Layer(rand)], 0


class Layer:
    def __init__(self, rand):
        self.keys = rand(4)


def attend(x, cache):
    cache.length += 1
    for layer in cache.layers:
        x = x * layer.keys.add_(x).tanh() + cache.length
    return x, cache


@replays(24)
def test_a_new_cache_for_each_run_of_calls(wrap, rand):
    fast, kept = wrap(attend), []
    for _ in range(8):
        cache = Cache(rand)
        kept.append(cache.layers[0].keys)
        for x in batches(rand, 6):
            y, same = fast(x, cache)
            yield exactly((y, same is cache, cache.length, kept))


def test_later_caches_need_no_capture(rand):
    fast, captures = ug.graphed(attend), []
    for _ in range(8):
        cache = Cache(rand)
        for x in batches(rand, 6):
            fast(x, cache)
        captures.append(fast.stats().captures)
    assert captures[4] == captures[-1] > 0


@replays(8)
def test_two_live_objects_take_turns(wrap, rand):
    fast = wrap(attend)
    for _ in range(6):
        fast(rand(4), Cache(rand))
    caches = Cache(rand), Cache(rand)
    for at, x in enumerate(batches(rand, 12)):
        yield exactly((fast(x, caches[at % 2])[0], [each.layers[1].keys for each in caches]))


@replays(4)
def test_an_object_that_is_also_state_keeps_its_identity(wrap, rand):
    own = Layer(rand)

    def step(x, layer):
        layer.keys = layer.keys + x
        return own.keys * (2 if layer is own else 3)

    fast = wrap(step, fallback="silent")
    for x in batches(rand, 10):
        yield fast(x, Layer(rand))
    for x in batches(rand, 6):
        yield fast(x, own)


@replays(5)
def test_edits_reach_the_callers_containers(wrap, rand):
    def step(batch, log):
        batch["y"] = batch.pop("x") * 2
        log.append(batch)
        return batch

    fast = wrap(step)
    for x in batches(rand, 6):
        batch, log = {"x": x}, []
        yield exactly((fast(batch, log) is batch, log[0] is batch, batch))


@replays(6)
def test_an_argument_holds_a_counter_that_is_also_state(wrap, rand):
    counts = {"calls": 0}

    def step(x, table):
        counts["calls"] += 1
        return x * table["calls"]

    fast = wrap(step, fallback="silent")
    yield from [fast(x, {"calls": 2}) for x in batches(rand, 10)]
    yield from [fast(x, counts) for x in batches(rand, 6)]


@pytest.mark.parametrize("verify", [0, 1])
def test_a_tensordict(rand, verify):
    tensordict = pytest.importorskip("tensordict")

    def program(wrap):
        fast = wrap(lambda batch: batch.set("y", batch["x"] + 1))
        for x in batches(rand, 10):
            batch = tensordict.TensorDict(x=x, batch_size=[4])
            yield exactly((fast(batch) is batch, batch["y"]))

    as_eager(program, replays=7, verify=verify)
