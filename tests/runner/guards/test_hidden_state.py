"""Ordinary programs whose state the guards have to see, though no code names it."""

import abc
import argparse
import builtins
import collections
import contextvars
import enum
import functools
import gc
import importlib
import importlib.util
import inspect
import io
import pdb
import pickle
import typing
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import unigraph as ug
from twins import Project, around, as_eager, batches, falls_back, replays, setting

# Calls that no hook sees


@replays(3)
def test_first_calls_at_a_debuggers_prompt(wrap, rand):
    config = SimpleNamespace(gain=1.0)
    fast = wrap(lambda x: x * config.gain, fallback="silent")

    def stop(fast, x):
        typed = io.StringIO("p fast(x)\np fast(x)\ncontinue\n")
        pdb.Pdb(stdin=typed, stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()
        return x

    stop(fast, rand(4))
    yield from around(rand, fast, setting(config, "gain"))


# Attributes that no code names


@replays(6)
def test_vars_of_an_object_that_was_reached_first(wrap, rand):
    args = argparse.Namespace(gain=1.0, bias=1.0)
    options = vars(args)

    def layer(x, gain, bias):
        return x * gain

    def block(x):
        return layer(x, **options)

    yield from around(rand, wrap(lambda x: block(x + args.bias)), setting(args, "gain"))


@replays(6)
def test_computed_name_that_a_class_inherits(wrap, rand):
    class Defaults:
        gain_0 = 1.0

    class Config(Defaults):
        pass

    fast = wrap(lambda x, layer=0: x * getattr(Config, f"gain_{layer}"))
    yield from around(rand, fast, setting(Defaults, "gain_0"))


@replays(6)
def test_getattribute_of_another_object(wrap, rand):
    class Model:
        def __init__(self):
            self.args, self.key = argparse.Namespace(gain=1.0), "gain"

        def forward(self, x):
            return x * self.args.__getattribute__(self.key)

    model = Model()
    yield from around(rand, wrap(model.forward), setting(model.args, "gain"))


@replays(6)
def test_computed_name_through_a_weak_proxy(wrap, rand):
    trainer = argparse.Namespace(gain_0=1.0)
    proxy = weakref.proxy(trainer)
    fast = wrap(lambda x, layer=0: x * getattr(proxy, f"gain_{layer}"))
    yield from around(rand, fast, setting(trainer, "gain_0"))


@replays(6)
def test_getattr_held_by_a_partial(wrap, rand):
    config, key = SimpleNamespace(gain=1.0), "gain"
    option = functools.partial(getattr, config)
    yield from around(rand, wrap(lambda x: x * option(key)), setting(config, "gain"))


@replays(6)
def test_namespaces_compared(wrap, rand):
    config, default = SimpleNamespace(gain=1.0), SimpleNamespace(gain=1.0)
    fast = wrap(lambda x: x + 1 if config == default else x * 2)
    yield from around(rand, fast, setting(config, "gain"))


@replays(6)
def test_namespace_as_the_text_of_a_key(wrap, rand):
    config = SimpleNamespace(gain=1.0)
    tables = {str(SimpleNamespace(gain=each)): rand(4) for each in (1.0, 2.0)}
    yield from around(rand, wrap(lambda x: x * tables[str(config)]), setting(config, "gain"))


@replays(6)
def test_format_string_in_a_variable(wrap, rand):
    config, pattern = SimpleNamespace(size="small"), "{0.size}_gain"
    gains = {"small_gain": 1.0, "large_gain": 2.0}
    fast = wrap(lambda x: x * gains[pattern.format(config)])
    yield from around(rand, fast, setting(config, "size", "large"))


@replays(6)
def test_getmembers(wrap, rand):
    weights = SimpleNamespace(first=1.0, second=1.0)

    def step(x):
        members = inspect.getmembers(weights, lambda each: type(each) is float)
        return x * sum(value for _, value in members)

    yield from around(rand, wrap(step), setting(weights, "first"))


@replays(6)
def test_runtime_protocol(wrap, rand):
    @typing.runtime_checkable
    class Quantized(typing.Protocol):
        zero_point: float

    layer = SimpleNamespace()
    fast = wrap(lambda x: x + 1 if isinstance(layer, Quantized) else x * 2)
    yield from around(rand, fast, setting(layer, "zero_point"))


@replays(6)
def test_first_attribute_of_a_function_that_did_not_run(wrap, rand):
    def clip(x):
        return x.clamp(-0.1, 0.1)

    fast = wrap(lambda x: clip(x) if getattr(clip, "enabled", False) else x + 1)
    yield from around(rand, fast, setting(clip, "enabled", True))


@replays(6)
def test_attribute_of_an_ordered_dict(wrap, rand):
    state = collections.OrderedDict()
    state.gain = 1.0
    yield from around(rand, wrap(lambda x: x * state.gain), setting(state, "gain"))


@replays(6)
def test_attribute_of_an_enum_argument(wrap, rand):
    class Task(enum.Enum):
        MAIN = 1

    Task.MAIN.weight = 1.0
    fast = wrap(lambda x, task: x * task.weight)
    yield from around(rand, lambda x: fast(x, Task.MAIN), setting(Task.MAIN, "weight"))


# Modules and globals


@replays(6)
def test_import_module_inside_the_function(wrap, rand, folder):
    with Project(folder, {"simsettings.py": "DT = 1.0"}) as load:
        settings = load("simsettings")
        fast = wrap(lambda x: x * importlib.import_module("simsettings").DT)
        yield from around(rand, fast, setting(settings, "DT"))


@replays(6)
def test_own_module_from_sys_modules(wrap, rand, folder):
    source = "import sys\nDT = 1.0\ndef step(x): return x * sys.modules[__name__].DT"
    with Project(folder, {"sim.py": source}) as load:
        yield from around(rand, wrap(load("sim").step), setting(load("sim"), "DT"))


@replays(6)
def test_first_import_is_in_the_capture(wrap, rand, folder):
    def step(x):
        import simsettings

        return x * simsettings.DT

    with Project(folder, {"simsettings.py": "DT = 1.0"}) as load:
        fast = wrap(step, warmup=0)
        yield from around(rand, fast, lambda: setattr(load("simsettings"), "DT", 2.0))


@replays(6)
def test_nested_code_of_a_module_loaded_by_path(wrap, rand, folder):
    source = "DT = 1.0\ndef step(x):\n    a, b = (x * DT * k for k in (1, 2))\n    return a + b"
    (folder / "plugin.py").write_text(source)
    spec = importlib.util.spec_from_file_location("plugin", folder / "plugin.py")
    plugin = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(plugin)
    yield from around(rand, wrap(plugin.step), setting(plugin, "DT"))


@replays(6)
def test_global_that_is_defined_later(wrap, rand, folder):
    with Project(folder, {"sim.py": "def step(x): return x * globals().get('DT', 1.0)"}) as load:
        yield from around(rand, wrap(load("sim").step), setting(load("sim"), "DT"))


@replays(6)
def test_setting_kept_in_builtins(wrap, rand):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtins, "GAIN", 1.0, raising=False)
        fast = wrap(lambda x: x * GAIN)  # noqa: F821
        yield from around(rand, fast, setting(builtins, "GAIN"))


# What C code holds


LIBRARIES = []  # PyTorch's own imports fail on an operator whose library has died


def operators(*kernels):
    library = torch.library.Library(f"unigraph_hidden_{len(LIBRARIES)}", "FRAGMENT")
    for number, kernel in enumerate(kernels):
        library.define(f"op{number}(Tensor x) -> Tensor")
        library.impl(f"op{number}", kernel, "CompositeImplicitAutograd")
    namespace = getattr(torch.ops, library.ns)
    LIBRARIES.append(library)
    return [getattr(namespace, f"op{number}") for number in range(len(kernels))]


@replays(6)
def test_two_kernels_from_one_factory(wrap, rand):
    def kernel_for(config):
        return lambda x: x * config.gain

    configs = SimpleNamespace(gain=1.0), SimpleNamespace(gain=1.0)
    first, second = operators(*map(kernel_for, configs))
    yield from around(rand, wrap(lambda x: second(first(x))), setting(configs[1], "gain"))


@replays(6)
def test_kernel_that_is_a_bound_method(wrap, rand):
    class Quantizer:
        gain = 1.0

        def kernel(self, x):
            return x * self.gain

    quantizer = Quantizer()
    (scaled,) = operators(quantizer.kernel)
    yield from around(rand, wrap(lambda x: scaled(x)), setting(quantizer, "gain"))


@replays(6)
def test_kernel_from_before_gc_freeze(wrap, rand):
    config = SimpleNamespace(gain=1.0)
    (scaled,) = operators(lambda x: x * config.gain)
    gc.freeze()
    try:
        yield from around(rand, wrap(lambda x: scaled(x)), setting(config, "gain"))
    finally:
        gc.unfreeze()


@replays(6)
def test_state_of_a_function_mode_around_the_call(wrap, rand):
    class Scaling(torch.overrides.TorchFunctionMode):
        gain = 1.0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result * self.gain if function is torch.tanh else result

    with Scaling() as mode:
        results = list(around(rand, wrap(lambda x: torch.tanh(x)), setting(mode, "gain")))
    yield from results


@replays(6)
def test_default_of_a_context_variable(wrap, rand):
    config = SimpleNamespace(gain=1.0)
    current = contextvars.ContextVar("current", default=config)
    yield from around(rand, wrap(lambda x: x * current.get().gain), setting(config, "gain"))


@replays(4)
def test_lru_cache_evicts_and_computes_again(wrap, rand):
    @functools.lru_cache(maxsize=1)
    def projection(size):
        return rand(size)

    yield from around(rand, wrap(lambda x: x * projection(4)), lambda: projection(5))


@replays(4)
def test_subclass_found_through_its_base(wrap, rand):
    class Term:
        pass

    class Penalty(Term):
        weight = 1.0

    fast = wrap(lambda x: x * sum(each.weight for each in Term.__subclasses__()))
    yield from around(rand, fast, setting(Penalty, "weight"))


@replays(6)
def test_weakly_held_object_dies(wrap, rand):
    owner = [argparse.Namespace(gain=2.0)]
    teacher = weakref.ref(owner[0])
    fast = wrap(lambda x: x + 1 if teacher() is None else x * teacher().gain)
    yield from around(rand, fast, owner.clear)


# Eager functions that share state with the graph


@falls_back("state")
def test_eager_function_appends_to_a_list_under_another_name(wrap, rand):
    losses = []
    meter = SimpleNamespace(history=losses)

    @ug.eager
    def record(x):
        losses.append(x.sum().item())

    def count():
        return len(meter.history)

    def step(x):
        record(x + 1)
        return x * count()

    yield from around(rand, wrap(step))


def test_eager_function_steps_a_scheduler_that_seldom_acts(rand):
    def program(wrap):
        optimizer = torch.optim.SGD([nn.Parameter(rand(4))], lr=1.0)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=4)

        @ug.eager
        def report(loss):
            scheduler.step(loss.item())

        def step(x):
            report((x * 0).sum() + 1)
            return x * optimizer.param_groups[0]["lr"]

        yield from around(rand, wrap(step))

    assert "which the graph uses" in str(as_eager(program, replays=4).reasons)


@pytest.mark.parametrize(("size", "is_frozen_again"), [(2, True), (4096, False), (4096, True)])
def test_a_read_only_array_that_is_thawed(rand, size, is_frozen_again):
    def program(wrap):
        table = np.ones(size)
        table.setflags(write=False)

        def change():
            table.setflags(write=True)
            table.fill(3)
            table.setflags(write=not is_frozen_again)

        yield from around(rand, wrap(lambda x: x * float(table[0])), change)

    as_eager(program, replays=6)


@replays(9)
def test_a_tensor_method_that_is_replaced(wrap, rand):
    fast = wrap(lambda x: (x @ x).sin())
    yield from around(rand, fast)
    with mock.patch.object(torch.Tensor, "sin", lambda x: x.cos()):
        results = list(map(fast, [rand(4), rand(4), rand(4)]))
    yield results, fast(rand(4))


@replays(6)
def test_a_class_that_is_registered(wrap, rand):
    class Scalar(abc.ABC):  # noqa: B024
        pass

    fast = wrap(lambda x: x * isinstance(1, Scalar))
    yield from around(rand, fast, lambda: Scalar.register(int))


def test_an_object_that_is_pickled(rand):
    def program(wrap):
        config = argparse.Namespace(gain=1.0)
        fast = wrap(lambda x: x * sum(pickle.dumps(config)))
        yield from around(rand, fast, lambda: setattr(config, "gain", 2.0))

    as_eager(program, replays=None, fallback="silent")


@replays(4)
def test_an_interpreted_graph_that_is_edited(wrap, rand):
    module = torch.fx.symbolic_trace(lambda x: torch.sin(x))
    _, node, _ = module.graph.nodes
    fast = wrap(lambda x: torch.fx.Interpreter(module).run(x))
    yield from around(rand, fast, lambda: setattr(node, "target", torch.cos))


@replays(3)
def test_under_the_meta_device(wrap, rand):
    fast, given = wrap(lambda x: (x + 1, torch.ones(1).is_meta)), list(batches(rand, 6))
    with torch.device("meta"):
        results = list(map(fast, given))
    yield results, fast(given[0])
