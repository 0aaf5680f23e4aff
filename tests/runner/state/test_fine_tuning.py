"""Whole training steps with an average of the weights, or with batches of many lengths."""

import random
import warnings
from collections import deque

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import unigraph as ug
from twins import as_eager, mlp

pytestmark = pytest.mark.paths("native")


def training(rand, make_ending, kind=torch.optim.AdamW):
    """`make_ending(model)` gives what each step calls last, and more state to compare."""

    def program(wrap):
        model = mlp(rand)
        optimizer, (ending, state) = kind(model.parameters(), lr=0.01), make_ending(model)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            ending(x)
            return loss.detach()

        with torch.enable_grad():
            yield [step(rand(3, 4)) for _ in range(24)], model.state_dict(), state

    return program


def said_of(program, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ug.UnigraphWarning)
        stats = as_eager(program, replays=None, **options)
    return stats, " ".join(str(e.message) for e in caught if e.category is ug.UnigraphWarning)


@pytest.mark.parametrize("counts_on", ["host", "device"])
@pytest.mark.parametrize("decay", [None, 0.9], ids=["mean", "ema"])
def test_an_average_that_counts_its_steps_in_a_tensor(rand, device, decay, counts_on):
    def averaging(model):
        rule = decay and swa_utils.get_ema_multi_avg_fn(decay)
        place = device if counts_on == "device" else None
        average = swa_utils.AveragedModel(model, place, multi_avg_fn=rule)
        return lambda _: average.update_parameters(model), average.state_dict()

    stats, said = said_of(training(rand, averaging))
    if device.type == "cpu" or (counts_on == "device" and decay):
        assert stats.replays >= 20 and stats.captures == 1 and not said
        return
    # On a GPU a mean reads its count after the optimizer's break, and no graph writes the host.
    assert any(each.backward_replays >= 4 for each in stats.parts.values())
    if counts_on == "host":
        assert stats.captures == 0 and sum(stats.reasons.values()) >= 16
        assert "n_averaged" in said and "capturable" not in said


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("fault", ["seed", "state"])
def test_the_optimizer_is_not_blamed_for_another_fault(rand, kind, fault):
    def faulty(_):
        seen = deque()
        return (lambda _: seen.append(1)) if fault == "state" else lambda _: torch.manual_seed(1), 0

    _, said = said_of(training(rand, faulty, kind))
    assert "runs eagerly" in said and kind.__name__ not in said


def test_it_is_blamed_for_a_fault_that_needs_its_eager_break(rand):
    def branching(_):
        return lambda x: x.sin() if x.sum() > 0 else x, 0

    _, said = said_of(training(rand, branching))
    assert "cannot be undone" in said and "capturable=True" in said


def test_it_is_blamed_for_its_own_state(rand):
    class Noting(torch.optim.SGD):
        def step(self):
            vars(self).setdefault("seen", deque()).append(1)
            super().step()

    _, said = said_of(training(rand, lambda _: (torch.sin, 0), Noting), verify=True)
    assert "optimizer.seen" in said and "Noting" in said


def test_batches_that_are_padded_to_their_longest_row(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    lengths = set()

    def program(wrap):
        config = transformers.BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)
        model = transformers.BertForSequenceClassification(config).to(device)
        optimizer = torch.optim.AdamW(model.parameters())

        @wrap
        def step(ids, labels):
            (loss := model(ids, attention_mask=ids > 0, labels=labels).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        for _ in range(80):
            rows = [torch.randint(1, 99, (random.randint(4, 12),)) for _ in range(4)]
            ids = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
            lengths.add(ids.shape[1])
            with torch.enable_grad():
                yield step(ids, torch.randint(2, (4,)).to(device))
        yield model.state_dict()

    stats = as_eager(program, replays=64)
    assert stats.captures <= len(lengths) + 2
    assert stats.eager_calls - sum(stats.reasons.values()) <= 5  # the first warm-ups
    assert any("first call with its sizes" in each for each in stats.reasons)
