"""What a framework reads from a file or a clock for the program, each call reads again."""

import io
import os
import time

import numpy as np
import pytest
import torch
from torch.utils import benchmark

import unigraph as ug
from twins import as_eager, batches

pytestmark = pytest.mark.paths("native")


def write_raw(path, value):
    np.full(4, value, np.float32).tofile(path)


def write_archive(path, value):
    torch.save(torch.tensor(value), path)


def write_while_small(path, value):
    write_raw(path, value)
    if value > 1:
        os.remove(path)


def in_framework(source, module="torch.utils.example"):
    """Return a function of `path` that counts as the framework's own code."""
    return eval(f"lambda path: {source}", {"__name__": module, "os": os, "time": time})


READS = {
    "tensor": (write_raw, lambda path: torch.from_file(path, size=4).sum().item()),
    "storage": (write_raw, lambda path: torch.UntypedStorage.from_file(path, False, 16)[3]),
    "archive": (
        write_archive,
        lambda path: sum(torch.PyTorchFileReader(path).get_record("data/0")),
    ),
    "array": (write_raw, lambda path: float(np.fromfile(path, np.float32)[0])),
    "records": (write_raw, lambda path: float(np.rec.fromfile(path, formats="f4")[0][0])),
    "existence": (write_while_small, in_framework("1 + os.path.exists(path)")),
    "listing": (write_while_small, in_framework("1 + len(os.listdir(os.path.dirname(path)))")),
}


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("name", READS)
def test_a_file_that_changes(rand, tmp_path, name, warmup):
    (write, read), path = READS[name], str(tmp_path / "file")

    def program(wrap):
        fast = wrap(lambda x: x * read(path))
        for at, x in enumerate(batches(rand, 12)):
            write(path, 1.0 if at < 8 else 30.0)
            yield fast(x)

    as_eager(program, replays=None, warmup=warmup, fallback="silent")


def test_a_clock(rand):
    now = in_framework("time.perf_counter_ns()")

    def program(wrap):
        fast = wrap(lambda x: (x + 1, now(None)))
        for x in batches(rand):
            before = time.perf_counter_ns()
            result, during = fast(x)
            yield result, before <= during

    as_eager(program, replays=4)


def test_a_benchmark_runs_at_each_call(rand):
    def program(wrap):
        fast = wrap(lambda x: (x + 1, benchmark.Timer("pass").timeit(1).times[0]))
        results, times = zip(*map(fast, batches(rand)), strict=True)
        yield results, len(set(map(id, times)))

    as_eager(program, replays=None, fallback="silent")


def test_numpys_clock(rand):
    def program(wrap):
        fast = wrap(lambda x: x * int(np.datetime64("now") > np.datetime64("2000")))
        yield from map(fast, batches(rand))

    as_eager(program, replays=0, fallback="silent")


@pytest.mark.skipif(not torch.distributed.is_available(), reason="There are no stores.")
def test_a_store(rand):
    def program(wrap):
        store = torch.distributed.HashStore()
        yield from map(wrap(lambda x: x * store.add("steps", 1)), batches(rand))

    as_eager(program, replays=4)


def test_the_clocks_of_machinery_cost_no_graph(rand):
    now = in_framework("time.time()", "torch._example")

    def program(wrap):
        yield from map(wrap(lambda x: x * (now(None) > 0)), batches(rand))

    as_eager(program, replays=7)


def test_memory_statistics_are_read_at_each_call(rand, monkeypatch):
    readings = []
    monkeypatch.setattr(
        torch.cuda.memory, "memory_stats", lambda device: {"allocated_bytes.all.peak": readings[-1]}
    )

    def program(wrap):
        fast = wrap(lambda x: (x + 1, torch.cuda.max_memory_allocated(0)))
        for at, x in enumerate(batches(rand)):
            readings.append(at)
            yield fast(x)

    as_eager(program, replays=4)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="There are no stores.")
@pytest.mark.parametrize("warmup", [0, 1])
def test_a_store_in_a_list(rand, warmup):
    def program(wrap):
        stores = [torch.distributed.HashStore()]
        yield from map(wrap(lambda x: x * stores[0].add("steps", 1)), batches(rand))

    with pytest.warns(ug.UnigraphWarning, match="a method of Store"):
        as_eager(program, replays=0, warmup=warmup)


FILE_USES = {
    "next": (lambda ins, outs: lambda x: x * float(next(ins[0])), 0),
    "loop": (lambda ins, outs: lambda x: x * next(float(line) for line in ins[0]), 0),
    "read by C": (lambda ins, outs: lambda x: x * float(next(iter(ins[0].readline, ""))), 0),
    "written by C": (lambda ins, outs: lambda x: x * sum(map(outs[0].write, "ab")), 0),
    "read by a call": (lambda ins, outs: lambda x: x * float(ins[0].readline()), 4),
    "written by a call": (lambda ins, outs: lambda x: x * outs[0].write("ab"), 4),
    "printed to": (lambda ins, outs: lambda x: print("ab", file=outs[0]) or x + 1, 4),
}


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("name", FILE_USES)
def test_a_file_in_a_list(rand, tmp_path, name, warmup):
    (make, replays), source, target = FILE_USES[name], tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join(map(str, range(20))))

    def program(wrap):
        with source.open() as lines, target.open("w") as log:
            yield from map(wrap(make([lines], [log])), batches(rand))
        yield target.read_text()

    as_eager(program, replays=replays, warmup=warmup, fallback="silent")


def test_readable_logs_in_a_list_cost_no_graph(rand, tmp_path):
    def program(wrap):
        def step(x):
            for log in logs:
                log.write("step")
            return x + 1

        with (tmp_path / "log").open("w+") as file:
            logs = [file, io.StringIO()]
            yield from map(wrap(step), batches(rand))
        yield (tmp_path / "log").read_text() + logs[1].getvalue()

    as_eager(program, replays=4)


def test_text_in_memory_in_a_list(rand):
    def program(wrap):
        texts = [io.StringIO("\n".join(map(str, range(20))))]
        yield from map(wrap(lambda x: x * float(next(texts[0]))), batches(rand))

    as_eager(program, replays=0, fallback="silent")
