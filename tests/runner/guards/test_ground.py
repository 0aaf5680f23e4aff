"""A capture stops before code that no real call has run, and leaves nothing behind."""

import contextlib
import io
import itertools
import logging
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import as_eager, batches, mlp

pytestmark = pytest.mark.paths("native")


def rebind_data(s):
    for old, new in zip(s.target.parameters(), s.net.parameters(), strict=True):
        old.data = (old.data + new.data) / 2


def from_vector(s):
    vector = nn.utils.parameters_to_vector(s.net.parameters()).detach()
    nn.utils.vector_to_parameters(vector, s.target.parameters())


CANNOT_BE_UNDONE = {
    "data": rebind_data,
    "vector": from_vector,
    "freezing": lambda s: s.net[0].requires_grad_(False),
    "iterator": lambda s: setattr(s, "scale", next(s.scales)),
    "hook": lambda s: s.net[0].weight.register_hook(lambda gradient: gradient / 2),
}


@pytest.mark.parametrize("period", [4, 5, 6])
@pytest.mark.parametrize("rare", CANNOT_BE_UNDONE.values(), ids=CANNOT_BE_UNDONE)
def test_a_rare_branch(rand, rare, period):
    @torch.enable_grad()
    def program(wrap):
        s = SimpleNamespace(net=mlp(rand), target=mlp(rand).requires_grad_(False), steps=0)
        s.scale, s.scales = 1.0, itertools.cycle([0.5, 2.0])
        optimizer = torch.optim.SGD(s.net.parameters(), 0.05)

        def step(x):
            optimizer.zero_grad()
            ((s.net(x) - s.target(x)).square().mean() * s.scale).backward()
            optimizer.step()
            s.steps += 1
            if s.steps % period == 0:
                rare(s)

        fast = wrap(step)
        for x in batches(rand, 14):
            fast(x)
            yield s.net[0].weight.detach(), s.target[0].weight

    as_eager(program, replays=3, fallback="silent")


@pytest.mark.parametrize("period", [4, 5])
@pytest.mark.parametrize("rare", CANNOT_BE_UNDONE.values(), ids=CANNOT_BE_UNDONE)
def test_a_rare_branch_beside_compiled_code(rand, rare, period):
    def program(wrap):
        s = SimpleNamespace(net=mlp(rand), target=mlp(rand).requires_grad_(False), steps=0)
        s.scale, s.scales = 1.0, itertools.cycle([0.5, 2.0])
        compiled = torch.compile(lambda x: x.sin(), backend="eager")

        def step(x):
            result = compiled(s.net(x) - s.target(x)) * s.scale
            s.steps += 1
            if s.steps % period == 0:
                rare(s)
            return result

        yield from map(torch.no_grad()(wrap(step)), batches(rand, 14))

    as_eager(program, replays=3, fallback="silent")


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("period", [1, 4, 5])
def test_a_hook_from_a_call_that_has_no_backward(rand, period, warmup):
    def program(wrap):
        weight, s = rand(4).requires_grad_(), SimpleNamespace(steps=0)

        def step(x):
            s.steps += 1
            if s.steps % period == 0:
                weight.register_hook(lambda gradient: gradient / 2)
            return x * weight

        yield from map(torch.no_grad()(wrap(step)), batches(rand, 12))
        with torch.enable_grad():
            yield torch.autograd.grad(weight.sum(), weight)

    as_eager(program, replays=None, warmup=warmup, fallback="silent")


def test_a_critic_that_is_frozen_at_every_third_step(rand):
    @torch.enable_grad()
    def program(wrap):
        maker, critic, s = mlp(rand), mlp(rand), SimpleNamespace(steps=0)
        first, second = (torch.optim.Adam(each.parameters()) for each in (critic, maker))

        def step(x):
            s.steps += 1
            critic.requires_grad_(True)
            first.zero_grad()
            (critic(maker(x).detach()) - critic(x)).mean().backward()
            first.step()
            if s.steps % 3 == 0:
                critic.requires_grad_(False)
                second.zero_grad()
                critic(maker(x)).mean().backward()
                second.step()

        fast = wrap(step)
        for x in batches(rand, 24):
            fast(x)
            yield maker[0].weight.detach(), critic[0].weight.detach()

    as_eager(program, replays=2, fallback="silent")


def under_finally(s, is_rare):
    torch.set_grad_enabled(False)
    try:
        if is_rare:
            s.out.write("rare")
    finally:
        torch.set_grad_enabled(True)


def effect_in_finally(s, is_rare):
    try:
        if is_rare:
            s.out.write("rare")
    finally:
        if is_rare:
            s.out.write("finally")
            s.out.write("again")


def under_bare_except(s, is_rare):
    while True:
        try:
            if is_rare:
                s.out.write("rare")
            return
        except:  # noqa: E722
            s.out.write("handler")


def swallowed(s, is_rare):
    with contextlib.suppress(BaseException):
        if is_rare:
            s.out.write("rare")


def leaving_a_with(s, is_rare):
    with torch.inference_mode():
        if is_rare:
            return
        torch.is_grad_enabled()


def between_switches(s, is_rare):
    torch.set_grad_enabled(False)
    s.weight.requires_grad_(False)
    if is_rare:
        s.out.write("rare")
    s.weight.requires_grad_(True)
    torch.set_grad_enabled(True)


def between_settings(s, is_rare):
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    if is_rare:
        torch.is_grad_enabled()
    torch.set_default_dtype(usual)


def in_a_handler(s, is_rare):
    try:
        {False: 0}[is_rare]
    except KeyError:
        next(s.items)


@pytest.mark.parametrize(
    "part",
    [
        *(under_finally, effect_in_finally, under_bare_except, swallowed, leaving_a_with),
        *(between_switches, between_settings, in_a_handler),
    ],
)
def test_a_stop_leaves_nothing_behind(rand, caplog, part):
    def program(wrap):
        s = SimpleNamespace(out=io.StringIO(), weight=rand(4).requires_grad_(), items=iter("abc"))
        fast = wrap(lambda x, at: (part(s, bool(at % 99 == due)), x.sin())[1])
        hooks = sys.gettrace(), sys.getprofile()
        with torch.enable_grad():
            for at, x in enumerate(batches(rand, 10)):
                yield fast(x, at)
                modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
                yield repr((modes, torch.get_default_dtype(), s.weight.requires_grad))
        yield s.out.getvalue() + "".join(s.items)
        assert hooks == (sys.gettrace(), sys.getprofile())

    caplog.set_level(logging.INFO, "unigraph")
    for due in (2, 3, 4):  # noqa: B007  # one of them is the capture's
        as_eager(program, replays=4)
    assert "it takes a branch" in caplog.text or part in (between_settings, leaving_a_with)


def test_a_handler_does_not_report_a_failed_capture(rand, capsys):
    def serve(x):
        try:
            return x * float(x.cpu().numpy().sum())
        except Exception:
            print("failed")
            return x

    def program(wrap):
        yield from map(wrap(serve), batches(rand))
        yield capsys.readouterr().out

    stats = as_eager(program, replays=None, fallback="silent")
    assert "print" not in str(stats.reasons) and "branch" not in str(stats.reasons)


def test_a_branch_that_only_captures_take(rand):
    def step(x):
        if ug.is_current_stream_capturing():
            return torch.sin(x)
        return x.sin()

    as_eager(lambda wrap: map(wrap(step), batches(rand)), replays=6)


def test_two_threads_learn_the_same_code(rand):
    """The first one is still being watched, and has passed `double`, when the second runs it."""
    backend = ug.get_backend().name

    def double(x):
        return x * 2

    inner = ug.graphed(double, backend=backend)

    @ug.eager
    def on_a_thread():
        (thread := threading.Thread(target=inner, args=[x])).start()
        thread.join()

    x = rand(4)
    with torch.enable_grad():
        ug.graphed(lambda x: (double(x), on_a_thread()))(x)
        assert torch.equal(inner(x), x * 2)
    assert "branch" not in str(inner.stats().reasons) and inner.stats().captures == 1
