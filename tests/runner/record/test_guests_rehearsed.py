"""A guest from outside, added by entry point, in captures that the cpu backend leads."""

import sys
import types

import numpy as np
import pytest

import unigraph as ug
from unigraph.backend import ArenaPool, BareBackend, Guest, Semantics, guests
from unigraph.testing.programs import affine, check_capture_works, full, value_of

pytestmark = pytest.mark.paths("native", "python")
settings = types.SimpleNamespace(mode=1)


def upload(data):
    """Stands for compiled code that uploads on its library's current stream."""
    array = library.empty((len(data),), "float32", 0)
    library.device(0).upload(array.ptr, np.float32(data), library.stream_handle(0))
    return array


class LibrarySemantics(Semantics):
    uploaders = (upload.__code__,)

    def modes(self):
        return settings.mode

    def uploads_constant(self, frame):
        return True


class Library(BareBackend):
    name = "toy"
    __module__ = "unigraph_toy"  # as for a real one, its own state is not guarded

    def __init__(self):
        super().__init__()
        self.semantics = LibrarySemantics(self)

    def device(self, index):
        return ug.get_backend("cpu").device(index)


library = Library()


class ToyGuest(Guest):
    backend = library

    def can_join(self, device):
        return device.is_host

    def use_stream(self, stream, device):
        return library.use_stream(stream, device)

    def create_pool(self, device):
        return ArenaPool(device, library.route)


@pytest.fixture(autouse=True)
def installed(choose, tmp_path, monkeypatch):
    choose("cpu")
    info = tmp_path / "toy-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    points = f"toy = {__name__}:ToyGuest\nbroken_toy = no_such_module:Guest\n"
    (info / "entry_points.txt").write_text(f"[unigraph.guests]\n{points}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "toy", types.ModuleType("toy"))
    guests._plugged.cache_clear(), guests._load.cache_clear()
    yield
    guests._plugged.cache_clear(), guests._load.cache_clear()


def toy(value):
    return upload([value] * 256)


def scaled(x, factor):
    return affine(ug.empty(like=x), x, factor)


def test_its_work_and_memory_are_the_captures():
    x, before = toy(1), library.stream_handle(0)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = scaled(scaled(x, 2), 3)
    canary = toy(0)
    ug.copy(x, toy(5))
    graph.replay()
    assert (value_of(y), value_of(canary), library.stream_handle(0)) == (30, 0, before)
    assert graph.pool().reserved_bytes > 0


def test_a_failed_capture_leaves_it_as_it_was():
    x = toy(1)
    with pytest.raises(ug.CaptureError), ug.graph(ug.CUDAGraph()):
        value_of(scaled(x, 2))
    assert (library.stream_handle(0), library._recording) == (0, None)
    check_capture_works()


def test_it_joins_only_once_it_is_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, "toy")
    x = toy(1)
    with pytest.raises(ug.CaptureError, match="the work is on toy"), ug.graph(ug.CUDAGraph()):
        scaled(x, 2)


def test_a_broken_one_is_named_and_left_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "broken_toy", types.ModuleType("broken_toy"))
    with pytest.warns(ug.UnigraphWarning, match="broken_toy cannot join.*no_such_module"):
        check_capture_works()


def test_arguments_results_and_state_may_be_its_own():
    class Model:
        def __init__(self):
            self.state = toy(1)

        def __call__(self, ours, theirs):
            self.state = scaled(self.state, 2)
            affine(theirs, theirs, 1, 1)
            return scaled(ours, 3), scaled(theirs, 5), theirs[:128]

    model = Model()
    fast = ug.graphed(model, fallback="raise")
    for call in range(8):
        given = toy(call)
        results = fast(full(call), given)
        assert [each.backend.name for each in results] == ["cpu", "toy", "toy"]
        assert list(map(value_of, results)) == [3 * call, 5 * call + 5, call + 1]
        assert (value_of(model.state), results[2].ptr) == (2 ** (call + 1), given.ptr)
    assert fast.stats().replays >= 4


def test_its_modes_are_guarded_only_where_it_is_used():
    state, unused = toy(1), ug.graphed(scaled)
    used = ug.graphed(lambda x: (scaled(x, 2), scaled(state, 2)))
    for settings.mode in (1, 1, 1, 2, 2, 2, 1):
        used(full(1)), unused(full(1), 2)
    assert (used.stats().captures, used.stats().replays, unused.stats().captures) == (2, 5, 1)
    used.freeze()
    used(full(1)), used(full(1))
    settings.mode = 3
    with pytest.warns(ug.UnigraphWarning, match="frozen"):
        used(full(1))


def test_a_constant_that_it_uploads_is_fresh_at_each_replay():
    def function(x):
        constant = upload([1.0] * 256)
        return scaled(x, 2), affine(constant, constant, 1, 1)

    fast = ug.graphed(function, fallback="raise")
    assert [value_of(fast(full(1))[1]) for _ in range(5)] == [2] * 5
    assert fast.stats().replays == 4


def test_a_loop_may_carry_its_arrays():
    count = ug.Kernel("", "more", reference=lambda out, x: np.less(x[0], 50, out=out))

    def goes_on(state):
        count(1, 1, out := ug.empty(1, "bool", like=state[1]), state[1])
        return out

    def function(a, b):
        return ug.while_loop(goes_on, lambda s: (scaled(s[0], 3), scaled(s[1], 2)), (a, b), 20)

    fast = ug.graphed(function, fallback="raise")
    for start, expected in ((10, [27, 80]), (30, [3, 60]), (99, [1, 99])):
        assert list(map(value_of, fast(full(1), toy(start)))) == expected
    assert fast.stats().replays == 2
