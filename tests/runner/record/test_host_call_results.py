"""What a host call returns or keeps behaves as in eager, whatever kind of object it is."""

import collections
import functools
import io
import queue
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from twins import Project, as_eager, batches, calls, exactly, signed

pytestmark = pytest.mark.paths("native")

Pair = collections.namedtuple("Pair", "first second")


def filled(items, kind=queue.SimpleQueue):
    source = kind()
    for each in items:
        source.put(each)
    return source


@pytest.mark.parametrize("kind", [queue.SimpleQueue, queue.Queue])
def test_items_and_a_sentinel_from_a_queue(rand, kind):
    def program(wrap):
        source = filled((None if at == 11 else at + 0.5 for at in range(20)), kind)

        def step(x):
            item = source.get()
            return x * 0 if item is None else x * item

        yield from map(wrap(step), batches(rand, 16))
        yield source.qsize()

    as_eager(program, replays=10, fallback="silent")


def first_or_one(item):
    try:
        return item[0]
    except TypeError:
        return 1


@pytest.mark.parametrize("use", [first_or_one, lambda item: 1 + hasattr(item, "__len__")])
def test_a_special_method_of_a_result(rand, use):
    def program(wrap):
        source = filled([Pair(2, 3)] * 8)
        yield from map(wrap(lambda x: x * use(source.get())), batches(rand))

    stats = as_eager(program, replays=None, fallback="silent")
    assert stats.replays >= 5 or "looks into a Pair" in str(stats.reasons)


def test_a_closure_that_is_named_as_a_global(rand):
    def program(wrap):
        sink = queue.Queue()

        def step(x):
            y = x * 2
            sink.put(functools.wraps(filled)(lambda: y))
            return x + 1

        yield from map(wrap(step), batches(rand))
        yield from (each() for each in sink.queue)

    as_eager(program, replays=0, fallback="silent")


@pytest.mark.parametrize("shared", ["result", "argument", None])
def test_an_array_that_both_a_queue_and_the_caller_have(rand, shared):
    def program(wrap):
        sink = queue.Queue()

        def step(x):
            y = x * 2
            sink.put(x if shared == "argument" else y.detach())
            return y if shared == "result" else y + 1

        fast = wrap(step)
        for x in batches(rand):
            fast(x).add_(1), x.add_(1)
            yield sink.get()

    as_eager(program, replays=0 if shared == "argument" else 5, fallback="silent")


def test_text_of_an_array_and_then_another_branch(rand):
    def program(wrap):
        out = io.StringIO()

        def step(x):
            print("a", file=out)
            print(f"x {x}", file=out)
            return x * 3 if x.sum().item() < 0 else x * 2

        yield from calls(wrap(step), signed(rand, "++++++-++"))
        yield out.getvalue()

    as_eager(program, replays=4, fallback="silent")


def test_text_of_a_list_that_holds_itself(rand, capsys):
    def step(x):
        (items := [1]).append(items)
        print(f"{items}")
        return x * 2

    def program(wrap):
        yield from map(wrap(step), batches(rand))
        yield capsys.readouterr().out

    as_eager(program, replays=5)


def test_a_files_syntax_warnings_are_not_repeated(rand, tmp_path):
    source = "def other(a):\n    return a is 1\ndef step(x):\n    print(1)\n    return x * 2\n"

    def program(wrap):
        with Project(tmp_path, {"old.py": source}) as load:
            with warnings.catch_warnings(action="ignore"):
                step = load("old").step
            with warnings.catch_warnings(record=True, action="always") as shown:
                yield from map(wrap(step), batches(rand))
            yield len(shown)

    as_eager(program, replays=5)


def test_a_mapped_file_that_changes(rand, tmp_path):
    def program(wrap):
        written = np.memmap(tmp_path / "table", "float32", "w+", shape=4096)
        table = np.asarray(np.memmap(tmp_path / "table", "float32", "r"))
        fast = wrap(lambda x: x * float(table[7]))
        for value in (1, 3):
            written[:] = value
            yield from map(fast, batches(rand))

    as_eager(program, replays=10, fallback="silent")


def test_a_rare_branch_changes_what_is_queued(rand):
    def program(wrap):
        sink = queue.Queue()

        def step(x):
            sink.put(item := {"y": (y := x * 2)})
            if x.sum().item() < 0:
                item["is_negative"] = True
                y.zero_()
            return x + 1

        for each in map(wrap(step), signed(rand, "++++++-++")):
            yield exactly((each, sink.get()))

    as_eager(program, replays=4, fallback="silent")


@pytest.mark.parametrize("way", ["block", "calls"])
def test_print_options_that_the_call_sets(rand, capsys, way):
    def in_a_block(x):
        with torch._tensor_str.printoptions(precision=1):
            print(x * 2)

    def by_calls(x):
        torch.set_printoptions(precision=1), print(x * 2), torch.set_printoptions(precision=4)

    def program(wrap):
        yield from map(wrap(in_a_block if way == "block" else by_calls), batches(rand))
        yield capsys.readouterr().out

    stats = as_eager(program, replays=None, fallback="silent")
    assert stats.replays or stats.reasons


def test_an_exit_in_a_host_call_runs_the_cleanup(rand):
    def program(wrap):
        lines = iter(range(9))
        out = SimpleNamespace(write=lambda _: next(lines) == 6 and sys.exit(3))
        total = rand(4)

        def step(x):
            try:
                total.add_(x)
                print(end="a", file=out)
            except SystemExit:
                total.zero_()

        for _ in map(wrap(step), batches(rand, 7)):
            yield total

    as_eager(program, replays=3, fallback="silent")
