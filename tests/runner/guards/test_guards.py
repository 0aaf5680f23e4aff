"""State that changes between calls."""

import collections
import contextvars
import dataclasses
import functools
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import unigraph as ug
from twins import as_eager

SCALE = 2.0
UNREAD = 0
context_scale = contextvars.ContextVar("scale")


def helper(x):
    return x * SCALE


class Slotted:
    __slots__ = ("value",)


class Model(nn.Module):
    offset = 1.0

    def __init__(self, device):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(device)
        self.register_buffer("table", torch.randn(4, 4, device=device))
        self.factor, self.terms = 2.0, [torch.randn(4, device=device)]
        self.steps = collections.OrderedDict(a=torch.sin, b=torch.cos)
        self.host, self.slotted, self.flags = np.ones(2), Slotted(), {"on"}
        self.slotted.value = 1.0
        self.settings = types.ModuleType("settings")
        self.settings.gain = 1.0
        self.bound = functools.partial(torch.add, other=1.0)
        self.local = threading.local()
        self.eval()

    @property
    def shift(self):
        return self.offset + context_scale.get(0.0)

    def finish(self, x, power=2):
        return helper(x) ** power + self.shift

    def forward(self, x):
        x = self.layers(x) @ self.table * self.factor + sum(self.terms)
        for step in self.steps.values():
            x = step(x)
        x = x * float(self.host[1]) * self.slotted.value * self.settings.gain * len(self.flags)
        x = x * getattr(self.local, "gain", 1.0) * getattr(self.table, "scale", 1.0)
        return self.finish(self.bound(x))


CHANGES = {
    "weight's storage": lambda m, _: setattr(m.layers[0].weight, "data", m.layers[0].weight * 2),
    "parameter": lambda m, _: setattr(m.layers[0], "bias", nn.Parameter(m.layers[0].bias + 1)),
    "buffer": lambda m, _: setattr(m, "table", m.table + 1),
    "restrided": lambda m, _: m.table.t_(),
    "resized": lambda m, _: m.terms[0].resize_(1),
    "swapped": lambda m, _: torch.utils.swap_tensors(m.table, m.table * 2),
    "storage grown": lambda m, _: m.table.untyped_storage().resize_(1 << 12),
    "frozen": lambda m, _: m.layers[0].weight.requires_grad_(False),
    "tensor's attribute": lambda m, _: setattr(m.table, "scale", 3.0),
    "float": lambda m, _: setattr(m, "factor", 3.0),
    "train": lambda m, _: m.train(),
    "list grown": lambda m, _: m.terms.append(m.table[0]),
    "dict reordered": lambda m, _: m.steps.move_to_end("a"),
    "dict entry": lambda m, _: m.steps.update(a=torch.tanh),
    "set": lambda m, _: m.flags.add("more"),
    "layer": lambda m, _: m.layers.__setitem__(2, nn.Tanh()),
    "hook": lambda m, _: m.layers.register_forward_hook(lambda *given: given[2] + 1),
    "host array": lambda m, _: m.host.fill(5),
    "slot": lambda m, _: setattr(m.slotted, "value", 4.0),
    "module's attribute": lambda m, _: setattr(m.settings, "gain", 4.0),
    "partial": lambda m, _: m.bound.keywords.update(other=2.0),
    "thread local": lambda m, _: setattr(m.local, "gain", 4.0),
    "context variable": lambda m, _: context_scale.set(1.0),
    "class attribute": lambda m, patch: patch.setattr(Model, "offset", 5.0),
    "method": lambda m, patch: patch.setattr(Model, "finish", lambda self, x: -x),
    "default": lambda m, patch: patch.setattr(Model.finish, "__defaults__", (3,)),
    "library's forward": lambda m, patch: patch.setattr(nn.Dropout, "forward", lambda s, x: -x),
    "global": lambda m, patch: patch.setitem(globals(), "SCALE", 7.0),
    "helper": lambda m, patch: patch.setitem(globals(), "helper", torch.abs),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_calls(device, rand, change):
    def program(wrap):
        model = Model(device)
        fast = wrap(model)
        context_scale.set(0.0)
        yield [fast(rand(8, 4)) for _ in range(3)]
        with pytest.MonkeyPatch.context() as patch:
            change(model, patch)
            yield [fast(rand(8, 4)) for _ in range(3)], model.state_dict()

    stats = as_eager(program, replays=4)
    assert (stats.captures, len(stats.reasons)) == (2, 1)


def test_the_recapture_names_what_moved(device, rand, caplog):
    model = Model(device)
    fast = ug.graphed(model)
    with caplog.at_level("INFO", "unigraph"):
        for call in range(4):
            if call == 2:
                CHANGES["weight's storage"](model, None)
            fast(rand(8, 4))
    assert "Model.layers.0.weight was moved" in caplog.text
    assert fast.stats().replays == 2


def test_what_changes_nothing_keeps_the_graph(device, rand, monkeypatch):
    def program(wrap):
        model = Model(device)
        fast = wrap(model)
        for call in range(5):
            model.factor = float("2.0")
            model.layers[0].weight.add_(1)
            model.layers[0].weight.grad = rand(4, 4)
            monkeypatch.setitem(globals(), "UNREAD", call)
            random.random(), np.random.rand()
            yield fast(rand(8, 4))

    assert as_eager(program, replays=4).captures == 1


def test_both_sides_of_a_switch_keep_their_graphs(device, rand):
    def program(wrap):
        model = Model(device)
        fast = wrap(model)
        for call in range(10):
            model.train(call % 2 == 0)
            yield fast(rand(8, 4))
        yield model.state_dict()
        assert model.layers[1].num_batches_tracked == 5

    assert as_eager(program, replays=8).captures == 2


def test_closures_imports_and_object_arguments(rand, monkeypatch):
    def program(wrap):
        monkeypatch.setitem(sys.modules, "tuning", tuning := types.ModuleType("tuning"))
        factor, tuning.gain, cache = 1, 1, Slotted()
        cache.value = rand(3)

        def function(x, cache):
            import tuning

            return x * factor * tuning.gain + cache.value

        fast = wrap(function)
        for step in range(12):
            factor += step == 3
            tuning.gain += step == 6
            if step == 9:
                cache.value = rand(3)
            yield fast(rand(3), cache)

    as_eager(program, replays=8)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch has removed torch.jit.script")
def test_a_scripted_module(device, rand):
    def program(wrap):

        model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(4)).to(device))
        fast = wrap(model)
        for training in (True, False):
            model.train(training)
            yield [fast(rand(8, 4)) for _ in range(5)]

    as_eager(program, replays=4)


def test_autocast_does_not_leave_stale_casts(device, rand):
    def program(wrap):
        layer = nn.Linear(4, 4).to(device)
        fast = wrap(layer)
        for enabled in (True, False, True):
            with torch.autocast(device.type, torch.bfloat16, enabled):
                yield [fast(rand(2, 4)) for _ in range(3)]
            layer.weight.add_(1)

    assert as_eager(program, replays=7).captures == 2


def test_an_optimizer_step_reads_the_present_gradients(device, rand):
    def program(wrap):
        weight = nn.Parameter(rand(4))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        step = wrap(optimizer.step)
        for call in range(9):
            if call % 3 == 0:
                weight.grad = rand(4) if call != 3 else None
            step()
            yield weight.detach()

    as_eager(program, replays=3)


def test_a_number_that_changes_between_all_calls_replays(device, rand):
    def program(wrap):
        fast = wrap(model := Model(device))
        for call in range(20):
            model.factor = call / 7
            yield fast(rand(2, 4))

    assert as_eager(program, replays=15).captures == 1


def test_other_state_that_changes_between_all_calls_stops_capturing(device, rand):
    def program(wrap):
        model = Model(device)
        fast = wrap(model)
        for call in range(20):
            model.host[1] = call / 7
            yield fast(rand(2, 4))

    with pytest.warns(ug.UnigraphWarning, match="Model.host changed"):
        as_eager(program, replays=0)


def test_freeze_stops_captures_and_checks(device, rand):
    model, x = Model(device), rand(2, 4)
    fast = ug.graphed(model)
    fast(x)
    expected = fast(x)
    fast.freeze()
    fast(x)
    model.factor = 9.0
    assert torch.equal(fast(x), expected)
    with pytest.warns(ug.UnigraphWarning, match="frozen"):
        assert all(torch.equal(fast(x[:1]), model(x[:1])) for _ in range(3))
    assert (fast.stats().captures, fast.stats().replays) == (1, 3)
    fast.clear()
    assert torch.equal(fast(x), model(x))


@pytest.mark.parametrize("way", ["argument", "clip", "zero", "hidden"])
def test_gradients_are_guarded_where_they_are_read(device, rand, way):
    def program(wrap):
        layer = nn.Linear(2, 2).to(device)
        weights, name = list(layer.parameters()), "GRAD".lower
        function, arguments = {
            "argument": (lambda w: w.sub_(w.grad), weights[:1]),
            "clip": (nn.utils.clip_grad_norm_, (weights, 0.1)),
            "zero": (layer.zero_grad, (False,)),
            "hidden": (lambda: weights[0] + getattr(weights[0], name()), ()),
        }[way]
        fast = wrap(function)
        for call in range(6):
            for weight in weights if call % 3 == 0 else ():
                weight.grad = torch.randn_like(weight)
            yield fast(*arguments), [each.grad for each in weights]

    as_eager(program, replays=3)


@pytest.mark.parametrize("way", ["dataclass", "getattr", "cache", "proxy", "values", "dispatch"])
def test_state_behind_an_indirection(rand, way):
    def program(wrap):
        box = Slotted()
        box.value = 1.0
        settings = {"box": box}

        @dataclasses.dataclass
        class Batch:
            x: torch.Tensor

            def scaled_here(self):
                return self.x * box.value

        cached = functools.cache(Model)
        overloaded = functools.singledispatch(lambda x: x)
        overloaded.register(torch.Tensor)(lambda x: x * box.value)
        target = Model("cpu")
        proxy, values = weakref.proxy(target), types.MappingProxyType(settings).values()
        fast = wrap(
            {
                "dataclass": lambda batch: batch.scaled_here(),
                "getattr": lambda batch: getattr(batch, "scaled" + way[:0] + "_here")(),
                "cache": lambda batch: batch.x * cached("cpu").factor,
                "proxy": lambda batch: batch.x * proxy.factor,
                "values": lambda batch: batch.x * sum(each.value for each in values),
                "dispatch": lambda batch: overloaded(batch.x),
            }[way]
        )
        for box.value in (1.0, 2.0):
            yield [fast(Batch(rand(3))) for _ in range(4)]
            target.factor = cached("cpu").factor = 5.0

    as_eager(program, replays=5)


def test_a_lazy_module(device, rand):
    def program(wrap):
        fast = wrap(nn.LazyLinear(2, device=device))
        yield [fast(rand(3)) for _ in range(5)]

    as_eager(program, replays=3)
