"""Arguments that a padded copy could not stand in for."""

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import as_eager


def buckets(**options):
    return ug.Buckets([4, 8], dim=0, **options)


@pytest.mark.parametrize("how", ["frozen", "nested"])
def test_padding_adds_nothing_to_gradients(device, rand, how):
    def program(wrap):
        model = nn.Linear(3, 3).to(device)
        loss = wrap(lambda x: model(x).tanh().sum(), buckets=buckets())

        def step(x):
            model.zero_grad()
            loss(x).backward()
            return model.bias.grad

        if how == "nested":
            step = wrap(step)
        else:
            for _ in range(3):
                loss(rand(3, 3))
            getattr(loss, "freeze", lambda: None)()
        with torch.enable_grad():
            yield from [step(rand(3, 3)).clone() for _ in range(3)]

    as_eager(program, replays=None, fallback="silent")


@pytest.mark.parametrize("how", ["frozen", "nested"])
def test_padding_keeps_writes_to_state_that_is_also_an_argument(rand, how):
    def program(wrap):
        cache = rand(20)

        def function(x):
            cache.add_(1)
            return x * 2

        fast = wrap(function, buckets=buckets())
        if how == "nested":
            call = wrap(lambda: fast(cache[:3]))
        else:
            getattr(fast, "freeze", lambda: None)()
            call = lambda: fast(cache[:3])  # noqa: E731
        for _ in range(3):
            call()
            yield cache

    as_eager(program, replays=None, fallback="silent")


@pytest.mark.parametrize("static", [(), ("cache",)])
def test_a_padded_argument_may_be_a_view_of_another(rand, static):
    def function(x, cache):
        cache.add_(1)
        return x * 2

    def program(wrap):
        cache = rand(20)
        fast = wrap(function, buckets=buckets(args=("x",)), static=static)
        for _ in range(3):
            yield fast(cache[:3], cache)
            yield cache

    with pytest.warns(ug.UnigraphWarning, match="share memory"):
        as_eager(program, replays=None)


WITHOUT_LAYOUT = {
    "conjugate argument": lambda fast, x: fast(x.cfloat().conj(), lambda x: x.abs()),
    "conjugate result": lambda fast, x: fast(x.cfloat(), lambda x: (x * 2).conj()).real,
    "sparse argument": lambda fast, x: fast(x.to_sparse(), lambda x: x.to_dense()),
    "vmap": lambda fast, x: torch.vmap(lambda row: fast(row, torch.neg))(x),
}


@pytest.mark.parametrize("kind", WITHOUT_LAYOUT)
def test_buckets_fall_back_for_arrays_without_a_layout(rand, kind):
    def program(wrap):
        yield WITHOUT_LAYOUT[kind](wrap(lambda x, f: f(x), buckets=buckets()), rand(3, 3))

    as_eager(program, replays=None, fallback="silent")


def test_padding_does_not_drop_attributes(rand):
    def program(wrap):
        x = rand(3)
        x.scale = 3
        yield wrap(lambda x: x * getattr(x, "scale", 1), buckets=buckets())(x)

    with pytest.warns(ug.UnigraphWarning, match="cannot be copied"):
        as_eager(program, replays=None)


def test_an_argument_to_pad_may_be_a_key(rand):
    def program(wrap):
        x = rand(3)
        scales = {x: 2.0}
        fast = wrap(lambda x: x * scales.get(x, 1.0), buckets=buckets())
        yield from [fast(x) for _ in range(4)]

    with pytest.warns(ug.UnigraphWarning, match="by identity"):
        as_eager(program, replays=None)


def test_a_padded_call_that_raises_keeps_its_changes_to_containers(rand):
    def function(x, log):
        log.append(1)
        raise KeyError

    def program(wrap):
        log = []
        with pytest.raises(KeyError):
            wrap(function, buckets=buckets())(rand(3), log)
        yield len(log)

    as_eager(program, replays=None)


def test_a_write_to_a_padded_argument_keeps_its_history(rand):
    def program(wrap):
        scale, leaf = nn.Parameter(rand(1)), rand(3).requires_grad_()
        fast = wrap(lambda x: x.mul_(scale) * 1, buckets=buckets(masked=True))
        with torch.enable_grad():
            x = leaf * 1
            fast(x)
            x.sum().backward()
        yield leaf.grad

    as_eager(program, replays=None)


def test_autograd_learns_of_a_write_to_a_padded_argument(rand):
    weight, x = nn.Parameter(rand(3)), rand(3)
    with torch.enable_grad():
        loss = (weight * x).sum()
    ug.graphed(lambda x: x.mul_(2), buckets=buckets())(x)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()
