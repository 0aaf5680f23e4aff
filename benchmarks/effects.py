"""A training step that prints and logs its loss, beside the same step that only returns it."""

import logging
import runpy
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

import unigraph as ug
from timing import compare, verdict

gpt = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_gpt.py"))
DEVICE = torch.device("cuda")
TARGET = 1.05


def reporter(file):
    log, state = logging.Logger("train"), SimpleNamespace(step=0)
    log.addHandler(logging.StreamHandler(file))

    def report(loss):
        state.step += 1
        print(f"step {state.step}: loss {loss:.4f}", file=file)
        log.info("step %d: loss %.4f", state.step, loss)

    return report


def trainer(size, report=None):
    torch.manual_seed(0)
    model = gpt["GPT"](size).to(DEVICE)
    optimizer = gpt["adamw"](model, DEVICE)

    def step(ids, targets):
        optimizer.zero_grad()
        loss = model(ids, targets)
        loss.backward()
        optimizer.step()
        value = loss.item()
        if report:
            report(value)
        return value

    return step


def main(inside, outside):
    size = gpt["Size"]()
    batch = gpt["batch_of"](size, DEVICE)
    quiet = ug.graphed(trainer(size), fallback="raise", optimize=False)
    loud = ug.graphed(trainer(size, reporter(inside)), fallback="raise", optimize=False)
    eager, report = trainer(size, reporter(outside)), reporter(outside)
    losses = [loud(*batch) for _ in range(12)]
    inside.seek(0)
    lines = [f"step {at}: loss {loss:.4f}" for at, loss in enumerate(losses, 1) for _ in range(2)]
    assert inside.read().splitlines() == lines and loud.stats().replays
    ways = {
        "returns its loss": lambda: quiet(*batch),
        "prints and logs it": lambda: loud(*batch),
        "the effects alone": lambda: report(losses[-1]),
        "returns it, then the effects": lambda: report(quiet(*batch)),
        "eager, prints and logs it": lambda: eager(*batch),
    }
    times = compare(ways, torch.cuda.synchronize, calls=15, rounds=41, sync_each=False)
    for name, (median, spread) in times.items():
        print(f"{name:32}{median:9.0f} us +-{spread:5.0f}")
    base, with_effects, effects, by_hand, _ = (median for median, _ in times.values())
    ratio = (with_effects - effects) / base
    print(f"less the effects' own time: {ratio:.3f}  {verdict(ratio <= TARGET)} {TARGET}")
    print(f"over the same effects outside the graphed step: {with_effects / by_hand:.3f}")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    with tempfile.TemporaryFile("w+") as inside, tempfile.TemporaryFile("w+") as outside:
        main(inside, outside)
