"""The memory that `graphed` holds for 12 batch sizes, beside the largest alone."""

import torch
import torchvision

import unigraph as ug
from timing import verdict

SIZES = [1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 56, 64]


def held(model, sizes):
    """MiB that PyTorch reserves for the graphs, whether in their pool or not."""
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    fast = ug.graphed(model, fallback="raise")
    for size in sizes:
        x = torch.randn(size, 3, 224, 224, device="cuda")
        for _ in range(2):
            torch.testing.assert_close(fast(x), model(x))
    assert fast.stats().graphs == fast.stats().replays == len(sizes)
    del x
    torch.cuda.empty_cache()
    return (torch.cuda.memory_reserved() - before) / 2**20


@torch.no_grad()
def main():
    model = torchvision.models.resnet50().cuda().eval()
    held(model, SIZES[-1:])  # libraries take their workspaces once
    largest, falling, rising = (held(model, each) for each in (SIZES[-1:], SIZES[::-1], SIZES))
    print(f"ResNet-50 on {torch.cuda.get_device_name()}; batch 64 alone: {largest:.0f} MiB")
    ratio = falling / largest
    print(f"largest first: {falling:.0f} MiB, {ratio:.2f}x, target 1.3x: {verdict(ratio <= 1.3)}")
    print(f"ascending:     {rising:.0f} MiB, {rising / largest:.2f}x")


if __name__ == "__main__":
    main()
