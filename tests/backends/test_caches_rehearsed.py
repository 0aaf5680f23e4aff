"""The logic that guards graphs against libraries' caches, with imitations of the GPU's parts."""

import ctypes
import gc
import itertools
import re
import weakref
from collections import OrderedDict
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

import unigraph as ug
from unigraph.backend import ModuleOwners, Stream
from unigraph.testing.programs import MIB

torch = pytest.importorskip("torch")

from unigraph_torch import dropout, libraries, memory, plans, private, workspaces  # noqa: E402
from unigraph_torch.operators import written_by  # noqa: E402


class Module:
    def __init__(self, ptr):
        self.ptr = ptr


def graph_of(*kernels):
    return SimpleNamespace(modules=lambda is_chosen: {k for k in kernels if is_chosen(k[1])})


def test_owners_are_found_young_or_old_and_searched_for_once(monkeypatch):
    owners, old, unused = ModuleOwners(attrgetter("ptr")), Module(1), Module(3)
    gc.collect()
    young = Module(2)
    graph = graph_of((1, "old"), (2, "young"), (9, "foreign"))
    assert set(owners.of(graph, [Module])) == {old, young}
    with monkeypatch.context() as patch:
        patch.setattr(gc, "get_objects", lambda _: pytest.fail("searched again"))
        assert set(owners.of(graph, [Module])) == {old, young}
    heir, unused = Module(9), weakref.ref(unused)
    assert owners.of(graph_of((9, "heir"), (8, "foreign")), [Module]) == [heir]
    assert unused() is None


def test_an_owner_that_has_unloaded_its_module_is_passed_over():
    owners, first, graph = ModuleOwners(attrgetter("ptr")), Module(11), graph_of((11, "kernel"))
    assert owners.of(graph, [Module]) == [first]
    first.ptr, second = None, Module(11)
    assert owners.of(graph, [Module]) == [second]


class Plans:
    """PyTorch's plan cache, and a device on which each plan has a table."""

    def __init__(self, limit):
        self.plans, self._limit, self._ids = OrderedDict(), limit, itertools.count()

    def use(self, *keys):
        for key in keys:
            self.plans.setdefault(key, next(self._ids))
            self.plans.move_to_end(key)
            self.max_size = self._limit
        return {key: self.plans.get(key) for key in keys}

    def allocation_id(self, key):
        return self.plans.get(key)

    @property
    def size(self):
        return len(self.plans)

    @property
    def max_size(self):
        return self._limit

    @max_size.setter
    def max_size(self, limit):
        self._limit = limit
        while len(self.plans) > limit:
            self.plans.popitem(last=False)


@pytest.fixture
def capture_ffts(monkeypatch):
    monkeypatch.setattr(plans, "tables_of_new_plan", lambda device, _, length: device.use(length))

    def capture(cache, native, *keys):
        cache.begin(Stream(3))
        used = native.use(*keys)
        graph = SimpleNamespace(kernel_names=lambda: {"vector_fft"} if keys else {"add"})
        return cache.end(graph, Stream(3)), used

    return capture


@pytest.mark.parametrize("limit", [0, 1, 2, 3, 8])
@pytest.mark.parametrize("is_warm", [True, False])
def test_no_plan_goes_unnoticed(capture_ffts, limit, is_warm):
    for later in itertools.product(["a", "c", "d", "clear", "shrink", "capture"], repeat=4):
        native = Plans(limit)
        cache = plans.PlanCache(native, native)
        native.use(*"ab" * is_warm)
        hazard, used = capture_ffts(cache, native, "a", "b")
        assert hazard() is None and used.items() <= native.plans.items()
        for step in later:
            if step == "clear":
                native.plans.clear()
            elif step == "shrink":
                native.max_size = max(native.size - 1, 0)
            elif step == "capture":
                capture_ffts(cache, native, "e")
            else:
                native.use(step)
        assert hazard() or used.items() <= native.plans.items(), later


def test_a_cache_with_room_raises_no_alarm_and_a_full_one_grows_once(capture_ffts):
    native = Plans(8)
    cache = plans.PlanCache(native, native)
    assert capture_ffts(cache, native)[0] is None and (native.size, native.max_size) == (0, 8)
    native.use("a")
    hazard, _ = capture_ffts(cache, native, "a")
    native.use(*"bcdefg")
    assert hazard() is None and not cache.take_coldness() and native.max_size == 8
    for round_ in range(3):
        native.use(*((round_, number) for number in range(20)), "a")
        assert hazard() == plans.LOST and cache.take_coldness() and not cache.take_coldness()
        hazard, _ = capture_ffts(cache, native, "a")
        assert hazard() is None and native.max_size == 9


def test_a_lost_plan_costs_one_eager_call(choose, monkeypatch):
    choose("cpu")
    use = libraries.LibraryUse.__new__(libraries.LibraryUse)
    use._plans = SimpleNamespace(take_coldness=[False, True].pop)
    monkeypatch.setattr(libraries, "_open", use)
    total, fast = torch.zeros(4), ug.graphed(lambda total: torch.fft.rfft(total.add_(1)))
    assert [fast(total)[0].item() for _ in range(5)] == [4, 8, 12, 16, 20]
    assert (fast.stats().eager_calls, fast.stats().replays) == (2, 3)


def test_the_reseeding_flag_follows_the_generators_state():
    header = Path(torch.__file__).parent / "include/ATen/cuda/CUDAGeneratorImpl.h"
    members = r"<CUDAGeneratorState> state_;\s+std::atomic_flag no_reset_rnn_state_\b"
    assert re.search(members, header.read_text())


class Generator:
    """Laid out as PyTorch's is, with a word before the state that happens to be the same in all."""

    device = "cuda"

    def __init__(self, _=None):
        self.words = (ctypes.c_size_t * 16)(7, id(self), 7, id(self), 0)
        self._cdata = ctypes.addressof(self.words)
        self.seed = self.offset = 0

    def graphsafe_set_state(self, other):
        self.words[3] = other.words[3]

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset


def test_pytorch_is_asked_for_the_dropout_state_only_after_a_sign(monkeypatch):
    generator, buffer, asked = Generator(), torch.zeros(4), []
    current = [buffer]
    monkeypatch.setattr(torch, "Generator", Generator)
    monkeypatch.setattr(dropout, "current_buffer", lambda _: asked.append(1) or current[0])
    generator.words[4], generator.offset = 1, 8
    hazard = dropout.Replaced(generator, buffer)
    for generator.offset in (8, 8, 12):
        assert hazard() is None and len(asked) == 1
    history = buffer * torch.ones(4, requires_grad=True)
    assert (hazard(), hazard(), len(asked)) == (None, None, 2)
    current[0] = torch.zeros(4)
    for name, sign in (("seed", 1), ("offset", 4)):
        with monkeypatch.context() as patch:
            patch.setattr(generator, name, sign)
            assert "seeded" in hazard()
    generator.words[4] = 0
    assert "seeded" in hazard()
    generator.words[4] = 1
    assert hazard() is None
    del history
    assert "seeded" in hazard()


@pytest.mark.parametrize(("probability", "is_training"), [(0.5, True), (0.5, False), (0.0, True)])
def test_an_rnn_writes_its_dropout_state(probability, is_training):
    x, state, rnn = torch.zeros(1, 1, 1), torch.zeros(4), torch.ops.aten._cudnn_rnn.default
    args = (x, [x], 1, None, x, None, 1, 1, 0, 2, False, probability, is_training, False, [], state)
    draws = bool(probability and is_training)
    assert [each is state for each in written_by(rnn, args, {})] == [True] * draws
    assert (private.dropout_state_in(rnn, args) is state) == draws


def test_the_dropout_state_is_found_without_running_the_rnn(monkeypatch):
    state, generator = torch.zeros(4), torch.Generator()

    def rnn(x, hidden, weights, *_):
        torch.empty(0).set_(weights[0].untyped_storage())
        torch._cudnn_rnn(
            x, weights, 2, None, hidden, None, 1, 1, 0, 1, False, 0.5, True, False, [], state
        )

    monkeypatch.setattr(private, "rnn_reseed_getter", lambda _: lambda: False)
    assert dropout.current_buffer(generator) is None  # the real call is well formed
    monkeypatch.setattr(torch, "rnn_tanh", rnn)
    with torch.inference_mode():
        assert dropout.current_buffer(generator) is state


@pytest.mark.parametrize("event", ["cleared", "outgrown"])
def test_a_workspace_of_any_size_on_any_stream_is_watched(monkeypatch, event):
    sizes, ids, at = [5 * MIB], {1 << 40: 1, 64: 2}, 1 << 40
    block = {"state": "active_allocated", "size": 6 * MIB, "requested_size": 5 * MIB}
    segment = {"address": at, "stream": 77, "segment_pool_id": (0, 0), "blocks": [block]}
    device = SimpleNamespace(allocation_id=ids.get, own_kernels=set())
    monkeypatch.setattr(memory, "segments", lambda pool: [] if pool else [segment])
    monkeypatch.setattr(workspaces, "_size_getters", lambda: [lambda: sizes[0]])
    monkeypatch.setattr(workspaces, "_sizes_seen", set())
    monkeypatch.setattr(workspaces, "_canary", lambda _: {64: 2})

    def hazard_of(word):
        graph = SimpleNamespace(argument_words=lambda _: {word})
        return workspaces.hazard_of(graph, Stream(77), (0, 1), [], device)

    hazard = hazard_of(at + 256)
    sizes[0] = MIB
    assert hazard() is None and hazard_of(at - 1) is None and hazard_of(at)
    if event == "cleared":
        del ids[64]
    else:
        sizes[0] = 6 * MIB
    assert "cuBLAS workspace" in hazard()
    sizes[0] = MIB
    assert "cuBLAS workspace" in hazard()


@pytest.mark.parametrize("is_still_live", [False, True])
def test_a_dead_pool_leaves_a_workspace_only_if_its_block_lives_on(monkeypatch, is_still_live):
    stream = SimpleNamespace(is_suspect=False, has_workspace=False)
    block = {"state": "active_allocated", "size": 32 * MIB, "requested_size": 32 * MIB}
    segment = {"address": 1 << 40, "stream": 77, "segment_pool_id": (0, 1), "blocks": [block]}
    monkeypatch.setitem(workspaces.OwnStream.all, 77, stream)
    monkeypatch.setattr(workspaces, "_size_getters", list)
    monkeypatch.setattr(memory, "segments", lambda _: [segment] * is_still_live)
    workspaces.note_leftovers(stream, (0, 1), [segment])
    assert stream.has_workspace == is_still_live
