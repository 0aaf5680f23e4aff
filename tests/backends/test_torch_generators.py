"""How each release of PyTorch is told of a capture's generators, and draws in a loop's body."""

from types import SimpleNamespace

import pytest

import unigraph as ug

torch = pytest.importorskip("torch")
generators = pytest.importorskip("unigraph_torch.generators")
private = pytest.importorskip("unigraph_torch.private")


class Graph:
    """The constructor of 2.11 to 2.14."""

    def __new__(cls, keep_graph=False):
        return super().__new__(cls)

    def __init__(self, **options):
        self.options, self.registered = options, []

    def register_generator_state(self, generator):
        self.registered.append(generator)


class LimitedGraph(Graph):
    """That of 2.16."""

    def __new__(cls, keep_graph=False, num_rng_states=8):
        return super().__new__(cls)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_generators_are_registered_only_where_that_is_needed(monkeypatch, is_lazy):
    monkeypatch.setattr(generators, "_REGISTERS_AT_FIRST_USE", is_lazy)
    with generators.with_generators(["one"]):
        assert generators.new_graph(Graph, True).registered == ([] if is_lazy else ["one"])
        assert generators.new_graph(Graph, False).registered == []


@pytest.mark.parametrize(("count", "room", "places"), [(0, 8, 10), (12, 8, 14), (0, 20, 22)])
def test_a_graph_has_room_for_them_and_for_the_default_and_the_spare(count, room, places):
    with generators.with_generators([object()] * count, room):
        drawing, idle = (generators.new_graph(LimitedGraph, each) for each in (True, False))
    assert (drawing.options["num_rng_states"], idle.options["num_rng_states"]) == (places, 0)
    assert not drawing.registered


def test_the_installed_release_is_recognised():
    is_limited = "num_rng_states" in torch.cuda.CUDAGraph.__doc__
    assert generators._limits_generators(private.UnhookedGraph) == is_limited
    assert hasattr(torch.cuda.CUDAGraph, "pools") == generators._REGISTERS_AT_FIRST_USE


def test_graphed_draws_from_many_generators_as_eager_does(torch_device):
    def sampler():
        own = [torch.Generator(torch_device).manual_seed(seed) for seed in range(12)]
        return lambda x: [x + torch.rand(2, device=x.device, generator=each) for each in own]

    fast, eager, x = ug.graphed(sampler()), sampler(), torch.zeros(2, device=torch_device)
    for _ in range(4):
        torch.testing.assert_close(fast(x), eager(x), rtol=0, atol=0)
    assert fast.stats().replays == 3


class LazyGenerator:
    """A CUDA generator of 2.14, in a capture: any state may be drawn from."""

    device = torch.device("cuda")

    def __init__(self, state=None):
        self.state = state or SimpleNamespace(offset=0)

    def graphsafe_get_state(self):
        return LazyGenerator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state

    def get_state(self):
        return torch.tensor([7, self.state.offset]).view(torch.uint8)

    def draw(self):
        self.state.offset += 4


@pytest.mark.parametrize("which", ["default", "own"])
def test_a_draw_in_a_body_is_noticed_where_pytorch_allows_it(monkeypatch, which):
    default, own, spare = (LazyGenerator() for _ in range(3))
    states = default.state, own.state
    monkeypatch.setattr(generators, "_REGISTERS_AT_FIRST_USE", True)
    monkeypatch.setattr(generators, "spare_generator", lambda _: spare)
    monkeypatch.setattr(torch.cuda, "default_generators", (default,))
    drawn = {"default": default, "own": own}[which]
    with generators.with_generators([own]):
        drawn.draw()
        with generators.without_draws(0):
            pass
        with pytest.raises(ug.UnsupportedError, match="repeat"), generators.without_draws(0):
            drawn.draw()
    assert default.state is states[0] and own.state is states[1]


@pytest.mark.parametrize("which", ["default", "own"])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_an_undeclared_draw_in_a_body_runs_eagerly(choose, monkeypatch, which, is_lazy):
    choose("torch")
    if is_lazy and not generators._REGISTERS_AT_FIRST_USE:  # register as a newer release would

        def begin(graph, *args, **options):
            for each in (generators.spare_generator(0), *generators._expected.get().generators):
                graph.register_generator_state(each)
            usual(graph, *args, **options)

        usual = private.UnhookedGraph.capture_begin
        monkeypatch.setattr(private.UnhookedGraph, "capture_begin", begin)
        monkeypatch.setattr(generators, "_REGISTERS_AT_FIRST_USE", True)

    def results(wrap, draws):
        torch.manual_seed(0)
        own = torch.Generator("cuda").manual_seed(1) if which == "own" else None

        def body(count, y):
            noise = torch.ones_like(y)
            if draws:
                with private.unwatched():  # as an extension's kernel is
                    noise.uniform_(generator=own)
            return count + 1, y + noise

        def function(count, y):
            return ug.while_loop(lambda state: state[0] < 3, lambda state: body(*state), (count, y))

        fast, start = wrap(function), torch.zeros((), device="cuda")
        return [fast(start, torch.zeros(4, device="cuda")) for _ in range(4)], fast

    for draws in (True, False):
        actual, fast = results(ug.graphed(fallback="silent"), draws)
        torch.testing.assert_close(actual, results(lambda f: f, draws)[0], rtol=0, atol=0)
        assert fast.stats().replays == (0 if draws else 3)
        assert not (draws and is_lazy) or "would repeat" in str(fast.stats().reasons)
