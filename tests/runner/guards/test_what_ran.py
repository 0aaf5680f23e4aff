"""Guards cover what the code that ran can read, whoever wrote it, and nothing else."""

import collections
import contextlib
import copy
import cProfile
import dataclasses
import enum
import functools
import io
import itertools
import operator
import os
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import unigraph as ug
from twins import Project, around, as_eager, falls_back, gradients, mlp, replays


@pytest.mark.parametrize(
    "line", ["from .settings import DT", "from . import settings; DT = settings.DT"]
)
def test_relative_import_inside_the_function(rand, tmp_path, line):
    step = f"def step(x):\n    {line}\n    return x * DT"
    files = {"simpkg/__init__.py": "", "simpkg/settings.py": "DT = 1.0", "simpkg/model.py": step}
    with Project(tmp_path, files) as load:
        step, settings, x = load("simpkg.model").step, load("simpkg.settings"), rand(4)
        fast = ug.graphed(step)
        for settings.DT in (1.0, 1.0, 1.0, 2.0):
            assert torch.equal(fast(x), step(x))
    assert fast.stats().replays == 2


@replays(6)
def test_users_file_is_called_wave(wrap, rand, folder):
    source = "class Sim:\n    def __init__(s): s.dt = 1.0\n    def step(s, x): return x * s.dt"
    with Project(folder, {"wave.py": source}) as load:
        sim = load("wave").Sim()
        yield from around(rand, wrap(sim.step), lambda: setattr(sim, "dt", 2.0))


@replays(6)
def test_users_file_is_named_like_a_namedtuples_globals(wrap, rand, folder):
    source = "dt = 1.0\ndef step(x): return x * dt"
    with Project(folder, {"namedtuple_tools.py": source}) as load:
        tools = load("namedtuple_tools")
        yield from around(rand, wrap(tools.step), lambda: setattr(tools, "dt", 2.0))


@replays(6)
def test_module_attribute_added_later(wrap, rand):
    config = types.ModuleType("config")
    fast = wrap(lambda x: x / getattr(config, "temperature", 1.0))
    yield from around(rand, fast, lambda: setattr(config, "temperature", 2.0))


@replays(6)
def test_module_attributes_named_in_a_tuple(wrap, rand):
    config = types.ModuleType("config")
    config.alpha = config.beta = 1.0
    fast = wrap(lambda x: x * sum(getattr(config, name) for name in ("alpha", "beta")))
    yield from around(rand, fast, lambda: setattr(config, "alpha", 2.0))


@replays(6)
def test_module_level_getattr(wrap, rand):
    config, values = types.ModuleType("config"), types.SimpleNamespace(dt=1.0)
    config.__getattr__ = lambda name: getattr(values, name)
    yield from around(rand, wrap(lambda x: x * config.dt), lambda: setattr(values, "dt", 2.0))


@replays(6)
def test_method_of_an_enum(wrap, rand):
    settings = {"slope": 1.0}

    class Activation(enum.Enum):
        LEAKY = 1

        def apply(self, x):
            return nn.functional.leaky_relu(x, settings["slope"])

    chosen = Activation.LEAKY
    yield from around(rand, wrap(lambda x: chosen.apply(x - 5)), lambda: settings.update(slope=0.1))


@replays(6)
def test_make_dataclass(wrap, rand):
    config = dataclasses.make_dataclass("Config", ["dt"])(1.0)
    yield from around(rand, wrap(lambda x: x * config.dt), lambda: setattr(config, "dt", 2.0))


@replays(6)
def test_length_of_a_loaders_dataset(wrap, rand):
    loader = torch.utils.data.DataLoader([1, 2])
    yield from around(
        rand, wrap(lambda x: x / len(loader.dataset)), lambda: loader.dataset.extend([3, 4])
    )


@replays(6)
def test_progress_bar_as_step_counter(wrap, rand):
    bar = pytest.importorskip("tqdm").tqdm(total=10, file=io.StringIO())
    yield from around(rand, wrap(lambda x: x * (1 + bar.n)), bar.update)


@replays(6)
def test_row_of_a_structured_array(wrap, rand):
    row = np.ones(2, dtype=[("dt", "f8")])[0]
    yield from around(
        rand, wrap(lambda x: x * float(row["dt"])), lambda: row.__setitem__("dt", 2.0)
    )


@replays(6)
def test_mask_of_a_masked_array(wrap, rand):
    data = np.ma.array([1.0, 2.0, 6.0], mask=False)
    yield from around(
        rand, wrap(lambda x: x * float(data.mean())), lambda: data.__setitem__(2, np.ma.masked)
    )


@replays(6)
def test_lru_cache_cleared_and_filled_again(wrap, rand):
    projection = functools.lru_cache(lambda size: rand(size, size))
    projection(4)
    yield from around(
        rand, wrap(lambda x: x @ projection(4)), lambda: (projection.cache_clear(), projection(4))
    )


@falls_back("the iterator schedule was advanced")
def test_iterator_advanced_by_a_for_loop(wrap, rand):
    schedule = (0.9**n for n in itertools.count())

    def steps(x):
        for n, rate in enumerate(schedule):
            x = x * rate
            if n == 2:
                break
        return x

    yield from around(rand, wrap(steps))


@replays(4)
def test_cache_keyed_by_a_tensors_version(wrap, rand):
    weight, cache = rand(4), types.SimpleNamespace(version=-1, value=None)

    def apply(x):
        if cache.version != weight._version:
            cache.version, cache.value = weight._version, weight.exp()
        return x * cache.value

    yield from around(rand, wrap(apply), lambda: weight.add_(1))


@replays(2)
def test_parametrize_cached_keeps_a_stale_weight(wrap, rand):
    layer = parametrizations.weight_norm(nn.Linear(4, 4, device=rand(1).device))
    fast = wrap(layer)
    with torch.no_grad():
        for _ in range(2):
            with parametrize.cached():
                results = [fast(rand(4)) for _ in range(3)]
            layer.load_state_dict({name: each * 2 for name, each in layer.state_dict().items()})
            yield from results


@replays(7)
def test_pydantic_config_within_reach(wrap, rand):
    class Config(pytest.importorskip("pydantic").BaseModel):
        dt: float = 1.0

    config = Config()
    yield from around(rand, wrap(lambda x: x * config.dt))


@replays(3)
def test_state_that_links_to_its_predecessors(wrap, rand):
    State = collections.namedtuple("State", "x previous")
    state = None
    for _ in range(1000):
        state = State(rand(4), state)
    fast = wrap(lambda state: state.x * 2)
    yield from (fast(state) for _ in range(4))


class Settings:
    scale = 1.0

    def __init__(self):
        self.gain, self.inner, self.steps = 1.0, types.SimpleNamespace(gain=1.0), 0


def gain_of(settings, name="ga"):
    return getattr(settings, name + "in")


LIBRARIES = []  # PyTorch's own imports fail on an operator whose library has died
READS = {
    "a computed name": gain_of,
    "a name in a variable": lambda s: sum(getattr(s, n) for n in "gain scale".split()),  # noqa: SIM905
    "a result's attribute": lambda s: getattr((lambda: s)(), "".join(["ga", "in"])),
    "vars": lambda s: sum(each for each in vars(s).values() if type(each) is float),
    "__dict__": lambda s: next(iter(s.__dict__.values())),
    "attrgetter": lambda s: operator.attrgetter("GAIN".lower())(s),
    "reduce": lambda s: functools.reduce(getattr, ["inner", "GAIN".lower()], s),
    "copy": lambda s: next(iter(vars(copy.copy(s)).values())),
    "format": lambda s: float("{0.gain}".format(s)),  # noqa: UP030, UP032
    "eval": lambda s: eval("s." + "GAIN".lower()),
    "pytree": lambda s: torch.utils._pytree.tree_leaves(vars(s))[0],
}


@pytest.mark.parametrize("under", ["nothing", "a profiler"])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_an_attribute_that_no_code_names(rand, read, under):
    def program(wrap):
        settings = Settings()

        def change():
            settings.gain = settings.inner.gain = 2.0

        is_profiled = under == "a profiler" and sys.version_info >= (3, 12)
        with cProfile.Profile() if is_profiled else contextlib.nullcontext():
            yield from around(rand, wrap(lambda x: x * read(settings)), change)

    as_eager(program, replays=5)


def test_what_did_not_run_guards_nothing_and_blocks_nothing(rand):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.steps, self.log = nn.Linear(4, 4, device=rand(1).device), 0, []
            self.batches, self.huge = itertools.cycle([1]), np.zeros(32 << 20, "u1")

        def report(self):
            self.log.append(next(self.batches) + self.steps + np.random.default_rng().random())

        def forward(self, x):
            if x.ndim > 1:
                self.report()
            return self.layer(x)

    def program(wrap):
        fast = wrap(model := Model())
        for call in range(8):
            model.steps += 1
            model.report()
            setattr(model, f"added{call}", call)
            yield fast(rand(4))

    assert as_eager(program, replays=7).captures == 1


@replays(7)
def test_an_iterator_that_is_named_and_not_used(wrap, rand):
    numbers, letters = (n for n in range(9)), iter("abcdefghi")
    fast = wrap(lambda x: x + next(numbers) + len(next(letters)) if x.ndim > 1 else x * 2)
    for _ in range(8):
        next(numbers), next(letters)
        yield fast(rand(4))


@replays(7)
def test_a_generator_that_the_call_makes_and_seeds(wrap, rand):
    yield from around(rand, wrap(lambda x: x * np.random.default_rng(0).random()))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        lambda: random.SystemRandom().random(),
        lambda: int.from_bytes(os.urandom(3)),
    ],
)
def test_fresh_randomness_is_never_frozen(rand, draw):
    fast, x = ug.graphed(lambda x: x * draw(), fallback="silent"), rand(1)
    assert len({fast(x).item() for _ in range(8)}) == 8
    assert fast.stats().replays or fast.stats().reasons


@replays(6)
def test_a_metaclass_and_the_environment(wrap, rand):
    class Meta(type):
        scale = 1.0

    class Config(metaclass=Meta):
        pass

    with pytest.MonkeyPatch.context() as patch:
        fast = wrap(lambda x: x * Config.scale * float(os.environ.get("A_GAIN", 1)))
        yield from around(rand, fast, lambda: setattr(Meta, "scale", 2.0))
        yield from around(rand, fast, lambda: patch.setenv("A_GAIN", "3"))


@replays(5)
def test_a_closure_that_only_the_dispatcher_holds(wrap, rand):
    library, scale = torch.library.Library(f"unigraph_closure_{len(LIBRARIES)}", "FRAGMENT"), [1.0]

    def register():
        library.define("scaled(Tensor x) -> Tensor")
        library.impl("scaled", lambda x: x * scale[0], "CompositeImplicitAutograd")

    register()
    LIBRARIES.append(library)
    scaled = getattr(torch.ops, library.ns).scaled
    yield from around(rand, wrap(lambda x: scaled(x)), lambda: scale.__setitem__(0, 2.0))


@replays(5)
def test_what_a_compiler_has_inlined(wrap, rand):
    settings = Settings()

    def inner(x):
        return x * settings.inner.gain

    torch.compiler.reset()
    compiled = torch.compile(lambda x: inner(x) + 1, backend="eager")
    yield from around(rand, wrap(compiled), lambda: setattr(settings.inner, "gain", 2.0))


@replays(7)
def test_what_only_a_later_backward_reads(wrap, rand):
    model, settings = mlp(rand), Settings()

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, given):
            ctx.given = given
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.given.gain, None

    fast = wrap(lambda x: Reverse.apply(model(x), settings.inner).sum())
    for settings.inner.gain in (1.0, -2.0):
        yield from gradients(rand, fast, model)


@replays(7)
def test_the_walk_runs_none_of_the_users_code(wrap, rand):
    class Lazy:
        def __getattr__(self, name):
            raise SystemExit(name)

        __iter__ = __len__ = __bool__ = __repr__ = property(lambda self: self.touched)

    holder = {"lazy": Lazy(), "scale": 2}
    yield from around(rand, wrap(lambda x: x * holder["scale"]))


def test_a_profile_hook_still_gets_its_events(rand):
    def function(x):
        return x + 1

    fast, names = ug.graphed(function), []
    sys.setprofile(hook := lambda frame, *_: names.append(frame.f_code.co_name))
    try:
        fast(rand(4)), fast(rand(4))
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
    assert "function" in names and fast.stats().replays == 1


@replays(4)
def test_wording_a_warning_is_output(wrap, rand):
    palette = {"switches": 0}

    class Coloured(UserWarning):
        def __init__(self):
            palette["switches"] += 1

    def function(x):
        Coloured()
        return x + 1

    fast = wrap(function)
    yield [fast(rand(4)) for _ in range(6)]
