"""`graphed` beside its peers: python benchmarks/speed.py [--out FOLDER] [SUITE ...]

Writes speed.json, and prints each target beside its measured ratio.
"""

import argparse
import json
import time
import timeit
from pathlib import Path

import torch

import models
from peers import by_hand, floor, from_tensordict, ours, race
from portable import own_code_race
from timing import turn, verdict
from unigraph.runner.api import dispatcher_of

HAND, CLONING = "by hand, _foreach_copy_", "by hand, _foreach_copy_ and clone"
BORROWED, OWNED, PARALLEL = "graphed, borrowed", "graphed", "graphed, optimize"
COMPILED = "reduce-overhead"


def two_kernels(*inputs):
    return torch.relu(torch.cat(inputs))


def small():
    for count in (1, 4, 16):
        samples = [[torch.randn(1024, device="cuda") for _ in range(count)] for _ in range(4)]
        first = samples[0]
        torch.compiler.reset()
        ways = {
            "eager": two_kernels,
            "C floor": floor(two_kernels, samples),
            BORROWED: ours(two_kernels, outputs="borrowed"),
            OWNED: ours(two_kernels),
            HAND: by_hand(two_kernels, first),
            CLONING: by_hand(two_kernels, first, clone=True),
            "by hand, copy_": by_hand(two_kernels, first, foreach=False),
            "make_graphed_callables": torch.cuda.make_graphed_callables(
                two_kernels, tuple(each.clone() for each in first)
            ),
            "CudaGraphModule": from_tensordict(two_kernels),
            COMPILED: torch.compile(two_kernels, mode=COMPILED),
        }
        targets = [(BORROWED, HAND, 0.85), (BORROWED, "C floor", 1.5)]
        targets += [(OWNED, CLONING, 0.65), (OWNED, COMPILED, 1 / 5)]
        yield f"two kernels, {count} inputs", race(ways, samples, two_kernels, calls=300), targets


def large():
    samples = [[torch.randn(64 << 20, device="cuda")] for _ in range(2)]
    ways = {
        BORROWED: ours(torch.relu, outputs="borrowed"),
        OWNED: ours(torch.relu),
        "by hand": by_hand(torch.relu, samples[0], foreach=False),
        "by hand, and clone": by_hand(torch.relu, samples[0], foreach=False, clone=True),
    }
    targets = [(BORROWED, "by hand", 1.05), (OWNED, "by hand, and clone", 1.05)]
    yield "one 256 MiB input", race(ways, samples, torch.relu, calls=20), targets


@turn()
def profile_guards(fast):
    """A synced call waits for its guards, where a queued one hides them behind the last replay."""
    ((_, entry, _),) = dispatcher_of(fast).builder.cache.graphs()
    guards = entry.guards
    seconds = min(timeit.repeat(guards.check, number=20, repeat=20)) / 20
    print(
        f"  guards alone: {seconds * 1e6:.0f} us for {len(guards.arrays)} arrays and "
        f"{len(guards.containers) + len(guards.namespaces)} dicts and lists; "
        f"{fast.stats().native_replays} native replays"
    )


def whole_models():
    gains = {"Llama 135M": 1.25, "Inception v3": 1.45}
    for name, build in models.ALL.items():
        model, samples = build()
        ways = {
            "by hand": by_hand(model, samples[0], foreach=False),
            OWNED: ours(model),
            PARALLEL: ours(model, optimize=True),
            "graphed, frozen": ours(model),
        }
        for _ in range(4):
            ways["graphed, frozen"](*samples[0])
        ways["graphed, frozen"].freeze()
        # Captured by hand, transformers builds a mask that it otherwise skips, and so rounds apart.
        times = race(ways, samples, model, calls=20, tolerance=0.1 * (name == "BERT-base"))
        expected = model(*samples[0])
        assert all(torch.equal(ways[way](*samples[0]), expected) for way in (OWNED, PARALLEL))
        print(f"{name}: optimize holds {ways[PARALLEL].stats().parallel_bytes >> 20} MiB more")
        profile_guards(ways[OWNED])
        most = 1 / gains[name] if name in gains else 1.03
        yield name, times, [(OWNED, "by hand", 1.03), (PARALLEL, "by hand", most)]


def until_replayed(wrap, sample):
    """Microseconds from wrapping to the end of the third call, by which both have replayed."""
    start = time.perf_counter()
    way = wrap()
    for _ in range(3):
        way(*sample)
    torch.cuda.synchronize()
    return way, ((time.perf_counter() - start) * 1e6, 0)


def compiled():
    model, samples = models.llama()
    model(*samples[0])
    torch.compiler.reset()
    with turn():
        plain, first = until_replayed(lambda: ours(model), samples[0])
    assert plain.stats().replays
    theirs, second = until_replayed(lambda: torch.compile(model, mode=COMPILED), samples[0])
    times = {"once": {OWNED: first, COMPILED: second}}
    yield "Llama 135M, from wrapping to a replay", times, [(OWNED, COMPILED, 0.1)]
    fused = torch.compile(model)
    ways = {OWNED: ours(fused), COMPILED: theirs}
    times = race(ways, samples, fused, calls=20, tolerance=0.05)  # two builds may fuse differently
    yield "Llama 135M, compiled", times, [(OWNED, COMPILED, 1.03)]


def other_backends():
    for name in ("cuda", "cupy"):
        targets = [(BORROWED, "own code", 1), (OWNED, "own code, and a copy", 1)]
        yield f"{name} backend, 4 inputs", own_code_race(name), targets


SUITES = {each.__name__: each for each in (small, large, whole_models, compiled, other_backends)}


def report(work, times, targets):
    print(work)
    for name in next(iter(times.values())):
        cells = (
            f"{how} {row[name][0]:9.1f} (IQR {row[name][1]:.1f})" for how, row in times.items()
        )
        print(f"  {name:36}", *cells, sep="  ")
    ratios = []
    for way, peer, most in targets:
        for how, row in times.items():
            if peer in row:
                ratio = row[way][0] / row[peer][0]
                ratios.append(
                    {"way": way, "peer": peer, "how": how, "ratio": ratio, "target": most}
                )
                outcome = f"target {most:.2f}: {verdict(ratio <= most)}"
                print(f"  {way} / {peer}, {how}: {ratio:.3f}, {outcome}")
    return {"microseconds": times, "ratios": ratios}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--out", type=Path, default=Path("build"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "work": {}}
    print(f"{results['card']}; microseconds a call")
    for suite in arguments.suites or SUITES:
        for work, times, targets in SUITES[suite]():
            results["work"][work] = report(work, times, targets)
            (arguments.out / "speed.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
