"""Each of PyTorch's optimizers replays, as it is or by the advice that it gets."""

import re
import warnings
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import as_eager

pytestmark = pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")

KINDS = [kind for kind in map(vars(torch.optim).get, torch.optim.__all__) if isinstance(kind, type)]
KINDS.remove(torch.optim.Optimizer)
STEPS = 24  # enough for a changing rate to end the captures


@pytest.fixture
def device(torch_device, path):
    if path != "native":
        pytest.skip("The advice is the same on every path.")
    return torch_device


@dataclass
class Recipe:
    kind: type
    rate: str
    options: dict = field(default_factory=dict)
    graphs: str = "step"
    dtype: torch.dtype = torch.float32

    def follow(self, advice):
        advice = re.sub(r"\(on a GPU.*?\)", "", advice)
        for option in re.findall(r"(fused|capturable)=True", advice):
            self.options[option] = True
        if "in place of foreach" in advice:
            del self.options["foreach"]
        if "lr=torch.tensor" in advice:
            self.rate = "tensor"
        if "zero_grad and step outside" in advice:
            self.graphs = "backward"
        if "only the closure" in advice:
            self.graphs = "closure"
        if "Adam in place of" in advice:
            self.kind = torch.optim.Adam

    def program(self, wrap, device):
        is_sparse = self.kind is torch.optim.SparseAdam
        model = nn.Embedding(4, 4, sparse=is_sparse, device=device, dtype=self.dtype)
        look_up = model if is_sparse else lambda x: model.weight.index_select(0, x)
        places = {"tensor": device, "host tensor": "cpu"}
        rate = torch.tensor(0.01, device=places[self.rate]) if self.rate in places else 0.01
        optimizer = self.kind(model.parameters(), lr=rate, **self.options)
        needs_closure = self.kind is torch.optim.LBFGS

        def backward(x):
            (loss := look_up(x).abs().square().sum()).backward()
            return loss.detach()

        def closure(x):
            model.zero_grad()
            return backward(x)

        def step(x):
            if needs_closure:
                return optimizer.step(lambda: closure(x))
            optimizer.zero_grad()
            loss = backward(x)
            optimizer.step()
            return loss

        if self.graphs == "backward":
            backward = wrap(backward)
        elif self.graphs == "closure":
            closure = wrap(closure)
        else:
            step = wrap(step)
        for _ in range(STEPS):
            yield step(torch.randperm(4, device=device)[:3]), model.state_dict()
            if self.rate != "fixed":
                optimizer.param_groups[0]["lr"] *= 0.9

    def run(self, device):
        """Compares with eager. Gives the replays, and what unigraph said."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ug.UnigraphWarning)
            stats = as_eager(lambda wrap: self.program(wrap, device), replays=None)
        said = [str(each.message) for each in caught if each.category is ug.UnigraphWarning]
        return stats.replays, " ".join(said)

    def explain(self, device):
        return next(self.program(lambda step: partial(ug.explain, step), device))[0]


def follow_until_it_replays(recipe, device):
    """Gives how many rounds of advice that took."""
    for rounds in range(3):
        replays, said = recipe.run(device)
        if not said:
            assert replays >= STEPS - 4 - 3 * (recipe.rate != "fixed")  # until it is seen to move
            return rounds
        assert recipe.kind.__name__ in said
        recipe.follow(said)
    pytest.fail(f"{recipe} still gets: {said}")


@pytest.mark.parametrize("rate", ["fixed", "changing", "tensor"])
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_each_optimizer_replays(device, kind, rate):
    recipe = Recipe(kind, rate, {"max_iter": 2} if kind is torch.optim.LBFGS else {})
    is_advised = kind in (torch.optim.LBFGS, torch.optim.SparseAdam)
    assert follow_until_it_replays(recipe, device) == is_advised


class Plain(torch.optim.Adam):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)


class Forwarding(torch.optim.Adam):
    def __init__(self, parameters, **options):
        super().__init__(parameters, **options)


@pytest.mark.parametrize("rate", ["changing", "tensor"])
@pytest.mark.parametrize("case", ["foreach", "complex"])
def test_an_optimizers_other_settings_replay(device, case, rate):
    recipe = {
        "foreach": Recipe(torch.optim.SGD, rate, {"foreach": True, "momentum": 0.9}),
        "complex": Recipe(torch.optim.SGD, rate, dtype=torch.complex64),
    }[case]
    assert follow_until_it_replays(recipe, device) == 0


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        *((name, "changing") for name in ("Adafactor", "Adagrad", "Adam", "Adamax", "ASGD")),
        *(("NAdam", "changing"), ("RAdam", "changing"), ("AdamW", "host tensor")),
        *(("Plain", "fixed"), ("Forwarding", "changing")),
    ],
)
def test_the_advice_does_away_with_the_break(device, name, rate):
    recipe = Recipe((vars(torch.optim) | globals())[name], rate)
    report = recipe.explain(device)
    assert report.costs and not report.blockers and name in report.advice[0]
    is_guarded = rate == "host tensor" and device.type == "cuda"  # by its contents
    assert follow_until_it_replays(recipe, device) == is_guarded
    recipe.follow(report.advice[0])
    assert not recipe.explain(device).costs
    assert follow_until_it_replays(recipe, device) == 0
