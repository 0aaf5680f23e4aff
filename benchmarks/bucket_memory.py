"""The memory that `graphed` holds for 12 batch sizes, beside the largest alone."""

import torch
import torchvision

import unigraph as ug
from timing import verdict

SIZES = [1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 56, 64]


def reserved():
    """MiB that PyTorch reserves, whether in a graph's pool or not."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 2**20


def call_each(fast, model, sizes, calls):
    for size in sizes:
        x = torch.randn(size, 3, 224, 224, device="cuda")
        for _ in range(calls):
            torch.testing.assert_close(fast(x), model(x))


def held(model, sizes):
    """Once every size is captured, and once each has been called again."""
    before, fast = reserved(), ug.graphed(model, fallback="raise")
    call_each(fast, model, sizes, 2)
    first = reserved() - before
    call_each(fast, model, sizes, 1)
    assert (fast.stats().graphs, fast.stats().replays) == (len(sizes), 2 * len(sizes))
    return first, reserved() - before


@torch.no_grad()
def main():
    model = torchvision.models.resnet50().cuda().eval()
    held(model, SIZES[-1:])  # libraries take their workspaces once
    _, largest = held(model, SIZES[-1:])
    print(f"ResNet-50 on {torch.cuda.get_device_name()}; batch 64 alone: {largest:.0f} MiB")
    for order, sizes in (("largest first", SIZES[::-1]), ("ascending", SIZES)):
        first, again = held(model, sizes)
        print(
            f"{order + ':':14} {first:.0f} MiB, {first / largest:.2f}x after the first pass; "
            f"{again:.0f} MiB, {again / largest:.2f}x after the second, "
            f"target 1.3x: {verdict(again <= 1.3 * largest)}"
        )


if __name__ == "__main__":
    main()
