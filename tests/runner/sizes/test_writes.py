"""A cache that is written in place is listed too, and a check that fails late loses no write."""

import random
import threading

import pytest
import torch
from growing import WIDTH, Decoder

import unigraph as ug
from twins import as_eager
from unigraph.runner.policy import thresholds

pytestmark = pytest.mark.paths("native", "python")


class Sliced:
    """Written and read as far as a position, which is a number."""

    def __init__(self, device, room=40):
        self.keys = [torch.zeros(1, room, WIDTH, device=device) for _ in range(3)]
        self.seen = 0

    def add(self, layer, key):
        self.keys[layer][:, self.seen : self.seen + 1] = key
        return self.keys[layer][:, : self.seen + 1]

    def arrays(self):
        return [each.clone() for each in self.keys]


class Stacked(Sliced):
    def __init__(self, device, room=40):
        self.keys, self.seen = torch.zeros(3, 1, room, WIDTH, device=device), 0


class Counted:
    """Read as a whole, and written at a position that each layer counts on the device."""

    def __init__(self, device, room):
        self.keys = [torch.zeros(1, room, WIDTH, device=device) for _ in range(3)]
        self.places = [torch.zeros(1, dtype=torch.long, device=device) for _ in range(3)]

    seen = property(lambda self: 0, lambda self, value: None)

    def add(self, layer, key):
        self.keys[layer].index_copy_(1, self.places[layer], key)
        self.places[layer] += 1
        return self.keys[layer]

    def arrays(self):
        return [each.clone() for each in (*self.keys, *self.places)]


def passed(model, cache):
    return model, lambda fast, x: fast(x, cache)


def in_attributes(model, cache):
    return lambda x: model(x, cache), lambda fast, x: fast(x)


def at_a_given_position(model, cache):
    def function(x, position):
        view = object.__new__(Sliced)
        view.keys, view.seen = cache.keys, position
        return model(x, view)

    positions = iter(range(99))
    return function, lambda fast, x: fast(x, next(positions))


def sliced(rand, kind, way, extra=None, mode=torch.no_grad):
    def program(wrap):
        with mode():
            cache = kind(rand(1).device)
            function, call = way(Decoder(extra).to(rand(1).device), cache)
            fast = wrap(function)
            for _ in range(40):
                yield call(fast, rand(1, 1, WIDTH)), cache.seen, *cache.arrays()

    return program


def prompts(rand, extra=None, rooms=range(12, 20), steps=10):
    def program(wrap):
        fast = wrap(Decoder(extra).to(rand(1).device))
        for room in rooms:
            cache = Counted(rand(1).device, room)
            for _ in range(min(room, steps)):
                yield fast(rand(1, 1, WIDTH), cache), *cache.arrays()

    return program


@pytest.mark.parametrize("kind", [Sliced, Stacked])
@pytest.mark.parametrize("way", [passed, in_attributes, at_a_given_position])
def test_a_cache_that_is_filled_up_to_a_position(rand, kind, way):
    as_eager(sliced(rand, kind, way), replays=15)


def test_in_inference_mode(rand):
    as_eager(sliced(rand, Sliced, passed, mode=torch.inference_mode), replays=15)


def test_ever_larger_caches_share_one_graph(rand):
    assert as_eager(prompts(rand), replays=66).captures <= 3


def test_each_cache_may_be_filled_to_its_end(rand):
    as_eager(prompts(rand, rooms=[4, 3, 2, 2, 1, 5, 6, 7]), replays=12, fallback="silent")


def test_a_cache_that_serves_for_long_gets_a_whole_graph(rand, monkeypatch):
    program = prompts(rand, rooms=[4, 5, 6, 7, 20], steps=20)
    listed = as_eager(program, replays=28).captures
    monkeypatch.setattr(thresholds, "WRITING_REPLAYS_BEFORE_PROMOTION", 11)
    assert as_eager(program, replays=28).captures == listed + 1


def test_sizes_whose_caches_live_on_keep_their_own_graphs(rand):
    fast = ug.graphed(Decoder().to(rand(1).device))
    caches = [Counted(rand(1).device, room) for room in range(8, 22)]
    for cache in caches * 3:
        fast(rand(1, 1, WIDTH), cache)
    assert fast.stats().graphs == len(caches)


def by_value(x, keys):
    return x + 1 if keys.sum().item() > -1e9 and x[0, 0, 0].item() < 1.2 else x


def test_a_check_that_fails_after_a_counter_has_moved(rand):
    stats = as_eager(prompts(rand, by_value, range(12, 26)), replays=40, fallback="silent")
    assert any("sizes change" in each for each in stats.reasons)


class Bounded(Sliced):
    def add(self, layer, key):
        return super().add(layer, key) + (self.keys[layer][0, self.seen] if layer == 2 else 0)


def test_an_error_after_a_write(rand):
    def program(wrap):
        total, cache = rand(WIDTH), Bounded(rand(1).device, 34)
        fast = wrap(Decoder(lambda x, keys: x + total.add_(x[0, 0]) / 99).to(rand(1).device))
        for _ in range(38):
            try:
                yield fast(rand(1, 1, WIDTH), cache)
            except IndexError as error:
                yield str(error)
            yield cache.seen, total.clone(), *cache.arrays()

    as_eager(program, replays=8, fallback="silent")


@pytest.mark.parametrize("is_state", [False, True])
def test_an_argument_that_comes_to_lie_in_the_cache(rand, is_state):
    def program(wrap):
        model, cache = Decoder().to(rand(1).device), Sliced(rand(1).device)
        function, _ = (in_attributes if is_state else passed)(model, cache)
        fast = wrap(lambda x, *given: function(x, *given) + x)
        for step in range(38):
            x = cache.keys[0][:, step : step + 1] if step > 32 else rand(1, 1, WIDTH)
            yield fast(x) if is_state else fast(x, cache), *cache.arrays()

    as_eager(program, replays=8, fallback="silent")


def work(x):
    for _ in range(15):
        x = x + x.sin() * 0.1
    return x


def stepping(rand, make, calls=30):
    """`make(cache, table, index)` gives a step of `x` and a position, and has state of its own."""

    def program(wrap):
        index = torch.ones((), dtype=torch.long, device=rand(1).device)
        fast = wrap(make(cache := rand(40, 4), rand(40, 4), index))
        yield from ((fast(rand(4), n), cache.clone()) for n in range(1, calls))

    return program


def test_an_index_on_the_device_that_is_then_overwritten(rand):
    def make(cache, table, index):
        def step(x, n):
            cache[n] = x
            y = work(x + table[index] + cache[:index].sum(0))
            index.fill_(n + 1)
            return y

        return step

    as_eager(stepping(rand, make), replays=12)


def test_a_view_that_outlasts_its_index(rand):
    def make(cache, table, index):
        def step(x, n):
            row = (table * work(x))[: n + 2][index]
            index.add_(1)
            y = work(x)
            cache[n] = row
            return y

        return step

    assert as_eager(stepping(rand, make), replays=0, fallback="silent").reasons


def test_two_storages_of_one_memory(rand):
    def make(cache, table, index):
        alias = torch.from_dlpack(table[3])

        def step(x, n):
            cache[n] = y = work(x - alias)
            table[3] = x
            return y

        return step

    stats = as_eager(stepping(rand, make), replays=0, fallback="silent")
    assert any("two storages" in each for each in stats.reasons)


def test_a_late_miss_keeps_the_writes_of_another_thread(rand):
    cache, stop, additions = rand(2, 99, 4).zero_(), threading.Event(), []

    def step(x, n):
        cache[0, n] += x
        y = work(work(x) + cache[0, :n].sum(0))
        return y + 1 if y[0].item() > 1e6 else y

    def add_to_the_other_row():
        while not stop.is_set():
            additions.append(cache[1].add_(1) is None)

    fast, thread = (
        ug.graphed(step, fallback="silent"),
        threading.Thread(target=add_to_the_other_row),
    )
    try:
        for n in range(60):
            if n == 20:
                thread.start()
            fast(rand(4) + (1e7 if n > 20 and n % 7 == 0 else 0), n)
            cache[0, n] = 0
    finally:
        stop.set()
        if thread.ident:
            thread.join()
    assert (cache[1] == len(additions)).all() and fast.stats().replays >= 10


def test_explain_stops_short_of_a_small_caches_end(rand):
    cache = Bounded(rand(1).device, 11)
    function, _ = in_attributes(Decoder().to(rand(1).device), cache)
    explanation = ug.explain(function, rand(1, 1, WIDTH))
    assert not explanation.blockers and cache.seen == 0 and not cache.keys[0].any()


LINES = [
    "{s}[n] = {a}[0]",
    "{s}[n % {k}] += {a}[1] / 9",
    "{s}[:n].mul_(0.9)",
    "{s}[n - 1 : n + 1].copy_({a})",
    "{s}[{k}].fill_(n)",
    "{s}.index_copy_(0, torch.arange(n, n + 2, device=x.device), {a})",
    "{a} = {b} + {s}[n]",
    "{a} = {b} + {s}[:n].mean(0)",
    "{a} = {b} + {s}[{k} : {k} + 2]",
    "{a} = {s}[2:4].mT.reshape(2, -1)",
    "{a} = {b} + {s}[torch.arange(2, device=x.device) + n]",
    "{s}[n] = {t}[n + 1]",
    "{a} = {b} + 1 if {b}.sum().item() < {k} + 6 else {b}",
    "{a} = {b} + 1 if {s}[:n].shape[0] == 24 + {k} else {b}",
    "{a} = {b} + {s}[: n // {k}][:4].sum(0, keepdim=True)",
]


def generated(seed, rand):
    rng = random.Random(seed)
    chosen = ["given[n] = a[0]", *rng.choices(LINES, k=7), *["{a} = {a} + {a}.sin() * 0.1"] * 40]
    lines = ["a, b = x + 1, x * 2"]
    for each in rng.sample(chosen, len(chosen)):
        names = rng.choices("ab", k=2) + rng.choices(["given", "state", "half"], k=2)
        lines.append(each.format(k=rng.randint(2, 7), **dict(zip("abst", names, strict=True))))
    source = "def step(x, given, n):\n" + "".join(f"    {e}\n" for e in (*lines, "return a, b"))

    def program(wrap):
        state, given = rand(80, 4), rand(40, 4)
        names = {"__name__": "generated", "torch": torch, "state": state, "half": state[::2]}
        exec(source, names)
        print(source)
        fast = wrap(names["step"])
        for n in range(2, 38):
            yield *fast(rand(2, 4), given, n), given.clone(), state.clone()

    return program


@pytest.mark.paths("native")
def test_generated_programs(rand):
    runs = [as_eager(generated(seed, rand), replays=None, fallback="silent") for seed in range(12)]
    assert sum(each.replays >= 8 for each in runs) >= 8, [each.replays for each in runs]
