"""A call into compiled code has effects, unless that code could be launching kernels."""

import ctypes
import functools
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

import unigraph as ug
from twins import around, as_eager, batches, replays

pytestmark = pytest.mark.paths("native")


def build(library, *flags):
    if not shutil.which("cc"):
        pytest.skip("There is no C compiler.")
    source, headers = Path(__file__).with_name("tally.c"), sysconfig.get_path("include")
    command = ["cc", "-shared", "-fPIC", f"-I{headers}", "-o", library, source, *flags]
    subprocess.run(command, check=True)
    return library


def load(library):
    spec = importlib.util.spec_from_file_location("tally", library)
    module, raw = importlib.util.module_from_spec(spec), ctypes.CDLL(library)
    names = ("Counter", "Table", "Callable", "Number")
    objects = {name.lower(): getattr(module, name)() for name in names}
    objects |= {f"{name}s": [each] for name, each in objects.items()}
    objects |= {"parts": [SimpleNamespace(**objects)], "raws": [raw], "symbols": [raw.tally_next]}
    return SimpleNamespace(module=module, raw=raw, bound=objects["counter"].next, **objects)


@pytest.fixture(scope="module")
def tally(tmp_path_factory):
    loaded = load(build(tmp_path_factory.mktemp("host") / "tally.so"))
    sys.modules["tally"] = loaded.module
    yield loaded
    del sys.modules["tally"]


USES = {
    "function": lambda tally: tally.module.next(),
    "ctypes": lambda tally: tally.raw.tally_next(),
    "method": lambda tally: tally.counter.next(),
    "bound method": lambda tally: tally.bound(),
    "new object": lambda tally: tally.module.Counter().next(),
    "property": lambda tally: tally.counter.fresh,
    "subscript": lambda tally: tally.table[0],
    "call": lambda tally: tally.callable(),
    "partial": lambda tally: functools.partial(tally.module.next)(),
}


@pytest.mark.parametrize("name", USES)
def test_a_counter_in_c(rand, tally, name):
    use = USES[name]

    def program(wrap):
        tally.raw.tally_reset()
        yield from map(wrap(lambda x: x * use(tally)), batches(rand))

    if name in ("new object", "property", "subscript", "partial"):
        with pytest.warns(
            ug.UnigraphWarning, match="of tally, whose effect a replay cannot repeat"
        ):
            as_eager(program, replays=0)
    else:
        as_eager(program, replays=4)


def in_a_loop(tally):
    return sum(each.fresh for each in tally.counters)


def through_a_setter(tally):
    tally.counter.fresh = 1
    return 1


def fresh_of(value):
    return value.fresh


def first(values):
    return values[0]


INDIRECT_USES = {
    "property of an item": lambda tally: tally.counters[0].fresh,
    "property of a result": lambda tally: first(tally.counters).fresh,
    "property of a local": in_a_loop,
    "property of a new object": lambda tally: tally.module.Counter().fresh,
    "second argument": lambda tally: fresh_of(SimpleNamespace(fresh=1)) + fresh_of(tally.counter),
    "tested property": lambda tally: 1 if tally.counter.fresh else 2,
    "attribute of a property": lambda tally: tally.counter.fresh.real,
    "printed property": lambda tally: print(tally.counter.fresh) or 1,
    "setter": through_a_setter,
    "conversion": lambda tally: float(tally.number),
    "operator of an item": lambda tally: tally.tables[0][0],
    "operator of a result": lambda tally: first(tally.tables)[0],
    "operator of an item's attribute": lambda tally: tally.parts[0].table[0],
    "operator of a new object": lambda tally: tally.module.Table()[0],
    "operator called by C": lambda tally: sum(map(float, tally.numbers)),
    "ctypes' subscript": lambda tally: tally.raw["tally_next"](),
    "method called by C": lambda tally: next(iter(tally.counters[0].next, None)),
}
INDIRECT_CALLS = {
    "object": lambda tally: tally.callables[0](),
    "ctypes' function": lambda tally: tally.symbols[0](),
    "ctypes' library": lambda tally: tally.raws[0].tally_next(),
}


def counting(rand, tally, use):
    def program(wrap):
        tally.raw.tally_reset()
        yield from map(wrap(lambda x: x * use(tally)), batches(rand))
        yield tally.raw.tally_next()

    return program


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("use", INDIRECT_USES.values(), ids=INDIRECT_USES)
def test_a_use_that_no_variable_shows(rand, tally, use, warmup):
    with pytest.warns(ug.UnigraphWarning, match="of tally, whose effect a replay cannot repeat"):
        as_eager(counting(rand, tally, use), replays=0, warmup=warmup)


@pytest.mark.parametrize("use", INDIRECT_CALLS.values(), ids=INDIRECT_CALLS)
def test_a_callee_that_no_variable_shows(rand, tally, use):
    replays = 4 if sys.version_info >= (3, 12) else 0
    as_eager(counting(rand, tally, use), replays=replays, fallback="silent")


def test_an_operator_of_an_item_of_an_argument(rand, tally):
    def program(wrap):
        tally.raw.tally_reset()
        fast = wrap(lambda x, tables: x * tables[0][0])
        yield from (fast(x, tally.tables) for x in batches(rand))

    with pytest.warns(ug.UnigraphWarning, match="it may use __getitem__ of tally"):
        as_eager(program, replays=0)


HARMLESS_USES = {
    "method of an item": lambda tally: tally.counters[0].next(),
    "test for None": lambda tally: 1 if tally.tables is None or tally.table is None else 2,
    "test of a class": lambda tally: 1 + isinstance(tally, tally.module.Table),
    "out of reach": lambda tally: first([SimpleNamespace(fresh=tally.raw is not None)]).fresh,
}


@pytest.mark.parametrize("use", HARMLESS_USES.values(), ids=HARMLESS_USES)
def test_an_extension_in_reach_costs_no_graph(rand, tally, use):
    as_eager(counting(rand, tally, use), replays=4)


def test_only_the_path_with_the_call_runs_eagerly(rand, tally):
    def program(wrap):
        tally.raw.tally_reset()
        fast = wrap(lambda x, counts: x * (tally.counter.next() if counts else 1))
        yield from (fast(rand(4), at % 4 == 3) for at in range(24))

    as_eager(program, replays=16, fallback="silent")


@pytest.mark.parametrize("is_direct", [True, False], ids=["itself", "through another"])
def test_a_library_that_loads_cuda_replays(rand, tmp_path, is_direct):
    launcher = build(tmp_path / f"liblauncher{is_direct}.so", "-DLAUNCHES")
    flags = ["-DLAUNCHES"] if is_direct else ["-Wl,--no-as-needed", launcher]
    library = build(tmp_path / "tally.so", *flags)
    one, raw = load(library).counter.one, ctypes.CDLL(library).tally_one

    def program(wrap):
        yield from around(rand, wrap(lambda x: x * one() * raw()))

    as_eager(program, replays=7)


@replays(4)
def test_the_c_librarys_generator(wrap, rand):
    libc = ctypes.CDLL(None)
    libc.srand(1)
    yield from map(wrap(lambda x: x * (libc.rand() % 100)), batches(rand))


@replays(7)
def test_ctypes_own_helpers_replay(wrap, rand):
    def step(x):
        word = ctypes.c_int(3)
        return x * ctypes.cast(ctypes.byref(word), ctypes.POINTER(ctypes.c_int))[0]

    yield from around(rand, wrap(step))


@replays(4)
def test_a_compiled_tokenizer(wrap, rand):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    fast = wrap(lambda x: x * tokenizer.get_vocab_size())
    yield from around(rand, fast, lambda: tokenizer.add_tokens(["word"]))
