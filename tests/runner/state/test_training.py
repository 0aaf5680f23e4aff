"""A whole training step under one `graphed`."""

import runpy

import pytest
import torch
from torch import nn

import unigraph as ug
from processes import EXAMPLES
from twins import as_eager

pytestmark = pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")


@pytest.fixture
def device(torch_device):
    return torch_device


def model_on(device):
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.ReLU(), nn.Linear(8, 1)).to(device)


def gradients(model):
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize("way", ["module", "step"])
def test_a_small_gpt_follows_eagers_loss_curve(device, way, path):
    example = runpy.run_path(EXAMPLES / "train_gpt.py")
    steps = 200 if device.type == "cuda" or path == "native" else 20
    size = example["Size"](vocabulary=32, width=32, layers=2, heads=2, length=16, batch=4)
    expected, _ = example["train"]("eager", size, steps, device)
    losses, stats = example["train"](way, size, steps, device)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    assert stats.replays >= steps - 3 and stats.captures == 1 and losses[-1] < losses[0]
    assert way == "step" or stats.backward_replays == steps - 2


@pytest.mark.parametrize("zeroing", ["first", "last", "in place", "outside"])
@pytest.mark.parametrize("warmup", [0, 1])
def test_a_step_leaves_eagers_weights_and_gradients(device, rand, zeroing, warmup):
    def program(wrap):
        model, kept = model_on(device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x):
            if zeroing in ("first", "in place"):
                optimizer.zero_grad(set_to_none=zeroing == "first")
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            if zeroing == "last":
                optimizer.zero_grad()
            return loss

        fast = wrap(step)
        for _ in range(7):
            if zeroing == "outside":
                optimizer.zero_grad()
            loss = fast(rand(5, 4))
            kept.append(gradients(model))
            yield loss.detach(), model.state_dict(), kept

    assert as_eager(program, replays=5, warmup=warmup).captures == 1


def test_micro_batches_accumulate_between_eager_steps(device, rand):
    def program(wrap):
        model = model_on(device)
        optimizer = torch.optim.Adam(model.parameters())
        fast = wrap(lambda x: model(x).sum().backward())
        for _ in range(5):
            optimizer.zero_grad()
            for _ in range(3):
                fast(rand(5, 4))
                yield gradients(model)
            optimizer.step()

    assert as_eager(program, replays=12).captures == 2


def test_a_float_rate_of_zero_stops_the_weights(device, rand):
    model = model_on(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    fast = ug.graphed(
        lambda x: (optimizer.zero_grad(), model(x).sum().backward(), optimizer.step())
    )
    for call in range(10):
        optimizer.param_groups[0]["lr"] = 0.1 * (call < 5)
        before = model[0].weight.detach().clone()
        fast(rand(5, 4))
        assert torch.equal(model[0].weight, before) == (call >= 5)
    assert fast.stats().replays == 7 and "['lr']" in str(fast.stats().reasons)


@pytest.mark.paths("native")
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_step_count_on_the_host_and_a_changing_rate_replay(device, rand, kind):
    def program(wrap):
        model = model_on(device)
        optimizer = kind(model.parameters(), 0.01)
        fast = wrap(
            lambda x: optimizer.zero_grad() or model(x).sum().backward() or optimizer.step()
        )
        for call in range(22):
            optimizer.param_groups[0]["lr"] *= 0.9 if kind is torch.optim.SGD else 1
            fast(rand(5, 4))
            yield model.state_dict(), call

    as_eager(program, replays=17)


def test_an_eager_optimizer_step_sees_the_graphs_gradients(device, rand):
    def program(wrap):
        model = model_on(device)
        update = ug.eager(torch.optim.AdamW(model.parameters()).step)
        fast = wrap(lambda x: model.zero_grad() or model(x).sum().backward() or update())
        for _ in range(6):
            fast(rand(5, 4))
            yield model.state_dict(), gradients(model)

    as_eager(program, replays=4)


@pytest.mark.paths("native")
def test_a_backward_into_an_arguments_history_runs_eagerly(device, rand):
    def program(wrap):
        model, earlier = model_on(device), nn.Linear(4, 4).to(device)
        fast = wrap(lambda x: model(x).sum().backward())
        for _ in range(5):
            fast(earlier(rand(5, 4)))
            yield gradients(model), gradients(earlier)

    with pytest.warns(ug.UnigraphWarning, match="reaches an argument"):
        as_eager(program, replays=0)


def test_a_history_from_before_only_delays_the_capture(device, rand):
    def program(wrap):
        model = model_on(device)

        def step(x):
            (loss := model(x).square().sum()).backward()
            return loss

        fast, losses = wrap(step), [step(rand(5, 4))]
        for call in range(8):
            losses = [*losses[: call < 2], fast(rand(5, 4))]
            yield gradients(model)

    as_eager(program, replays=4)


def test_verify_compares_gradients_and_applies_them_once(device, rand):
    def program(wrap):
        model = model_on(device)
        fast = wrap(lambda x: model(x).sum().backward())
        for _ in range(6):
            fast(rand(5, 4))
            yield gradients(model)

    as_eager(program, replays=4, verify=2)


def test_a_history_that_stays_gets_the_remedy(gpu):
    def program(wrap):
        model = model_on(gpu)
        fast = wrap(lambda x: model(x).sum().backward())
        with torch.enable_grad():
            snapshot = model[0].weight.clone()
            for _ in range(8):
                fast(torch.randn(5, 4, device=gpu))
                yield gradients(model), snapshot.detach()

    with pytest.warns(ug.UnigraphWarning, match="Drop or detach"):
        as_eager(program, replays=0)


def test_hooks_on_parameters_are_guarded(device, rand):
    def program(wrap):
        model, scale = model_on(device), [1.0]
        fast = wrap(lambda x: model.zero_grad() or model(x).sum().backward())
        for call in range(12):
            if call == 4:
                model[0].weight.register_hook(lambda gradient: gradient * 2 * scale[0])
            scale[0] = float(call < 8)
            fast(rand(5, 4))
            yield gradients(model)

    assert as_eager(program, replays=8).captures == 3


@pytest.mark.parametrize("late", ["drops gradients", "needs gradients"])
def test_an_eager_function_that_turns_to_gradients_later(device, rand, late):
    def program(wrap):
        model, extra, seen = model_on(device), nn.Linear(4, 1).to(device), []
        optimizer = torch.optim.SGD([*model.parameters(), *extra.parameters()], 0.1)

        @ug.eager
        def penalty(x):
            seen.append(0)
            is_on = len(seen) > 5 and late == "needs gradients"
            return extra(x.clone()).sum() if is_on else x.new_zeros(())

        guard = ug.eager(lambda: model.zero_grad() if len(seen) > 5 and "drops" in late else None)

        def step(x):
            optimizer.zero_grad()
            (model(x).sum() + penalty(x)).backward()
            guard()
            optimizer.step()

        fast = wrap(step)
        for _ in range(8):
            fast(rand(5, 4))
            yield model.state_dict(), extra.state_dict(), len(seen)

    with pytest.warns(ug.UnigraphWarning, match="gradients"):
        as_eager(program, replays=2)


@pytest.mark.parametrize("unscales", [False, True])
def test_a_gradient_scaler_that_steps_outside(device, rand, unscales):
    def program(wrap):
        model, scaler = model_on(device), torch.amp.GradScaler(device.type, 4.0, growth_interval=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def backward(x):
            scaler.scale(model(x).sum()).backward()
            unscales and scaler.unscale_(optimizer)

        fast = wrap(backward)
        for _ in range(7):
            optimizer.zero_grad()
            fast(rand(5, 4))
            scaler.step(optimizer), scaler.update()
            yield model.state_dict()

    as_eager(program, replays=0 if unscales else 5, fallback="silent")
