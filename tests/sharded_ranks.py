"""One rank of test_distributed.py's sharded programs, started by torchrun."""

import contextlib
import gc
import io
import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

import unigraph as ug

on_gpu = os.environ["UNIGRAPH_BACKEND"] == "torch"
device = torch.device("cuda:0" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh(device.type, (ranks,))
warnings.simplefilter("error", ug.UnigraphWarning)


def collectives():
    """How many the group has been given. On a GPU it does not see those of a replay."""
    return 0 if on_gpu else dist.group.WORLD._get_sequence_number_for_group()


def exactly(value):
    if isinstance(value, list | tuple):
        return list(map(exactly, value))
    if isinstance(value, DTensor):
        return value.placements, value.shape, value.stride(), exactly(value.to_local())
    return (type(value), value.dtype, value.tolist()) if torch.is_tensor(value) else value


def scenario(replays, reason="", gradients=False, is_alike=True):
    """Runs `program(wrap)` eagerly and graphed. After each yield, all has to be the same."""

    def check(program):
        if sys.argv[1:] and program.__name__ not in sys.argv:
            return
        wrapped = []

        def wrap(function):
            fallback = "silent" if reason else "warn"
            wrapped.append(ug.graphed(function, fallback=fallback))
            return wrapped[-1]

        def run(wrapper):
            torch.manual_seed(0)
            start = collectives()
            with torch.set_grad_enabled(gradients):
                return [(exactly(each), collectives() - start) for each in program(wrapper)]

        expected, actual = run(lambda function: function), run(wrap)
        for at, (theirs, ours) in enumerate(zip(expected, actual, strict=True)):
            assert ours == theirs, f"{program.__name__}, value {at}:\n{ours}\nand eager's\n{theirs}"
        stats = wrapped[0].stats()
        parts = {path: each.replays for path, each in stats.parts.items()}
        counts, everyones = (stats.replays, stats.captures, parts), [None] * ranks
        dist.all_gather_object(everyones, counts)
        assert everyones == [counts] * ranks or not is_alike, (program.__name__, everyones)
        assert stats.replays + sum(parts.values()) >= replays, (program.__name__, stats)
        assert reason in str(stats.reasons), (program.__name__, stats)
        for each in wrapped:
            each.clear()

    return check


def common(*shape):
    return torch.randn(shape, device=device)


def own(*shape):
    """Other values on each rank."""
    return common(ranks, *shape)[rank].clone()


def spread(placement, *shape):
    local = common(*shape) if placement.is_replicate() else own(*shape)
    return DTensor.from_local(local, mesh, [placement], run_check=False)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)).to(device)


def parallel_mlp(**options):
    return parallelize_module(
        mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel(**options)}
    )


@scenario(replays=9)
def tensor_parallel_inference(wrap):
    fast = wrap(model := nn.Sequential(parallel_mlp(), parallel_mlp()))
    weight = model[0][0].weight
    for call in range(12):
        if call == 3:
            weight.mul_(2)
        if call == 6:
            weight._local_tensor = own(*weight.to_local().shape)
        if call == 9:
            model[1][2].weight = nn.Parameter(model[1][2].weight * 3)
        yield fast(common(3, 4))


@scenario(replays=5, is_alike=False)
def one_rank_captures_again(wrap):
    fast = wrap(model := parallel_mlp())
    for call in range(8):
        if call == 4 and rank == 0:
            model[0].bias._local_tensor = model[0].bias.to_local() + 1
        yield fast(common(3, 4))


@scenario(replays=3)
def inference_mode_and_sharded_results(wrap):
    fast = wrap(parallel_mlp(use_local_output=False, output_layouts=Shard(0)))
    with torch.inference_mode():
        yield from [fast(common(4, 4)) for _ in range(4)]


@scenario(replays=3)
def a_sharded_embedding(wrap):
    table = nn.Embedding(8, 4, device=device)
    fast = wrap(parallelize_module(table, mesh, RowwiseParallel(input_layouts=Replicate())))
    yield from [fast(torch.randint(8, (5,), device=device)) for _ in range(5)]


@scenario(replays=4, reason="no plain layout")
def parts_of_an_eager_call(wrap):
    first, second = parallel_mlp(), parallel_mlp()
    fast = wrap(lambda x: second(first(x.to_dense())))
    yield from [fast(common(3, 4).to_sparse()) for _ in range(10)]


@scenario(replays=0, reason="is a view")
def a_view_of_an_argument(wrap):
    fast = wrap(lambda x: x.t())
    for _ in range(4):
        result = fast(given := spread(Shard(0), 4, 4))
        result.mul_(2)
        yield given, given._version


@scenario(replays=9)
def other_placements(wrap):
    fast = wrap(lambda x: (x.redistribute(placements=[Replicate()]).tanh(), x.sum(0), (-x).t(), x))
    for _ in range(4):
        for placement in (Shard(0), Shard(1), Partial()):
            result = fast(given := spread(placement, 4, 4))
            given.mul_(2)
            yield result, result[-1] is given


@scenario(replays=3)
def writes_in_place(wrap):
    total = spread(Shard(0), 4)
    fast = wrap(lambda x: total.add_(x.mul_(2)))
    for _ in range(4):
        yield fast(given := spread(Shard(0), 4)) is total, total, given


@scenario(replays=0, reason="keeps changing")
def changing_numbers(wrap):
    fast = wrap(lambda x, number: ((x * number).full_tensor(), x + number))
    yield from [fast(spread(Partial(), 4), 1 + call / 8) for call in range(10)]


@scenario(replays=3)
def a_loss_is_read(wrap):
    fast = wrap(lambda x: x.sum().full_tensor().item())
    yield from [fast(spread(Shard(0), 4)) for _ in range(5)]


@scenario(replays=3)
def collectives_still_running(wrap):
    fast = wrap(lambda x: functional.all_reduce(x + 1, "sum", mesh))
    for _ in range(4):
        yield fast(functional.all_reduce(own(1 << 16), "sum", mesh)).sum()


@scenario(replays=3)
def switches(wrap):
    weight = spread(Replicate(), 4)
    fast = wrap(lambda x: weight + x)
    with implicit_replication():
        yield from [fast(common(4)) for _ in range(4)]
    with contextlib.suppress(RuntimeError):
        yield fast(common(4))


@scenario(replays=6)
def a_parallel_loss(wrap):
    fast = wrap(lambda x, target: nn.functional.cross_entropy(x, target))
    for context in (contextlib.nullcontext, loss_parallel):
        with context(), implicit_replication():
            for _ in range(4):
                yield fast(spread(Shard(1), 3, 4), torch.randint(4, (3,), device=device))


@scenario(replays=0, reason="random numbers for a DTensor")
def random_numbers(wrap):
    fast = wrap(torch.rand_like)
    with warnings.catch_warnings(action="ignore"):
        yield from [fast(spread(Shard(0), 4)).shape for _ in range(4)]


def training(wrap, model, optimizer=None, clears_first=True, calls=10):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)

    def step(x):
        if clears_first:
            optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        if not clears_first:
            optimizer.zero_grad()
        return loss.detach()

    fast = wrap(step)
    for call in range(calls):
        loss = fast(own(6, 4))
        yield loss, [(each.detach(), each.grad) for each in model.parameters()]
        if call == 6:
            with torch.no_grad():
                yield model(own(2, 4))


@scenario(replays=5, gradients=True)
def a_tensor_parallel_step(wrap):
    yield from training(wrap, parallel_mlp())


@scenario(replays=3, gradients=True)
def gradients_accumulate_beside_an_eager_optimizer(wrap):
    model = parallel_mlp()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        scheduler.step()

    fast = wrap(step)
    for _ in range(9):
        fast(common(6, 4))
        yield [(each.detach(), each.grad) for each in model.parameters()]


@scenario(replays=0, reason="gradients through an array subclass", gradients=True)
def a_tensor_parallel_module_with_gradients(wrap):
    yield from training(lambda step: step, wrap(parallel_mlp()))


def sharded(**options):
    gc.collect()  # FSDP's registry leads to dead models too, which ranks collect at other times
    model = nn.Sequential(mlp(), mlp(), nn.Linear(4, 1, device=device))  # one rank has none
    for each in (model[0], model[1], model):
        fully_shard(each, mesh=mesh, **options)
    return model


@scenario(replays=5, gradients=True)
def a_fully_sharded_step(wrap):
    yield from training(wrap, sharded())


@scenario(replays=5, gradients=True)
def a_fully_sharded_step_with_adam(wrap):
    model = sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    yield from training(wrap, model, torch.optim.AdamW(model.parameters()), clears_first=False)


@scenario(replays=0, reason="torch._print", gradients=True)
def a_capture_fails_while_weights_are_gathered(wrap):
    model = sharded()
    model[1][1].register_forward_hook(lambda module, args, y: torch._print(""))
    yield from training(wrap, model, calls=6)


@scenario(replays=0, reason="changes state")
def a_gathered_weight_is_printed(wrap):
    model, printed = sharded(), io.StringIO()
    model[1][2].register_forward_hook(lambda module, args, y: print(module.bias, file=printed))
    fast = wrap(model)
    yield from [fast(own(2, 4)) for _ in range(6)]
    yield printed.getvalue()


@scenario(replays=2, gradients=True)
def fully_sharded_gradients_accumulate(wrap):
    model = sharded()

    def function(batches):
        for at, x in enumerate(batches):
            model.set_requires_gradient_sync(at == 1)
            model(x).sum().backward()

    fast = wrap(function)
    for call in range(7):
        model.set_requires_gradient_sync(call != 5)
        fast([own(2, 4), own(2, 4)])
        yield [each.grad for each in model.parameters()]


@scenario(replays=0, reason="post_forward_order grows")
def fully_sharded_inference(wrap):
    """Only a backward empties FSDP's list of the forward passes so far."""
    fast = wrap(sharded())
    yield from [fast(own(2, 4)) for _ in range(6)]


@scenario(replays=0, reason="gradients", gradients=True)
def a_fully_sharded_module_with_gradients(wrap):
    yield from training(lambda step: step, wrap(sharded()))


dist.barrier()
dist.destroy_process_group()
print(f"rank {rank} of {ranks} is done", flush=True)
# The mesh keeps gloo's threads alive, and one that frees a tensor while Python shuts down aborts.
os._exit(0)
