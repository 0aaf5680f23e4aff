"""An argument whose address or id leaves the function that took it is used in place."""

import copy
import ctypes
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unigraph as ug
from twins import as_eager, batches

pytestmark = pytest.mark.paths("native", "python")


def shard_of(number):
    return (number >> 4) % 1009


def address_of(x):
    return x.data_ptr()


def id_of(*values):
    return next(id(each) for each in values)


def stored(x):
    box = SimpleNamespace()
    box.address = x.data_ptr() + 4
    return x + shard_of(box.address)


def enclosed(x):
    address = x.data_ptr()
    return x + (lambda: shard_of(address))()


def in_a_loop(x):
    address = 0
    for _ in range(2):
        y = x + shard_of(address)
        address = x.data_ptr()
    return y


def as_an_item(x):
    table = {}
    table["id"] = id(x)
    return x + shard_of(table["id"])


def as_a_key(x):
    table = {}
    table[id(x)] = 1
    return x + shard_of(*table)


def as_a_default_key(x):
    table = defaultdict(list)
    table[id(x)].append(1)
    return x + shard_of(*table)


def as_a_member(x):
    seen = set()
    seen.add(x.data_ptr())
    return x + shard_of(*seen)


def by_another_name(x):
    name_of = id
    return x + shard_of(name_of(x))


ESCAPES = {
    "passed": lambda x: x + shard_of(x.data_ptr()),
    "passed by keyword": lambda x: x + shard_of(number=x.data_ptr()),
    "a view's": lambda x: x + shard_of(x[1:].data_ptr()),
    "a storage's": lambda x: x + shard_of(x.untyped_storage().data_ptr()),
    "returned": lambda x: x + shard_of(address_of(x)),
    "one of two": lambda x: x + shard_of(x.data_ptr() if len(x) else 0),
    "in a list": lambda x: x + shard_of(max([each.data_ptr() for each in (x, x)])),
    "in a tuple": lambda x: x + shard_of((x.data_ptr(), 0)[0]),
    "to a builtin": lambda x: x + divmod(x.data_ptr(), 1009)[1],
    "to an operator": lambda x: x.double().add(x.data_ptr()),
    "as an operand": lambda x: (x.double() + x.data_ptr()).sin(),
    "as text": lambda x: x + int(f"{x.data_ptr()}"[-3:]),
    "looked up": lambda x: x + shard_of(getattr(x, "data_ptr")()),  # noqa: B009
    "stored": stored,
    "enclosed": enclosed,
    "in a loop": in_a_loop,
    "id passed": lambda x: x + shard_of(id(x)),
    "id returned": lambda x: x + shard_of(id_of(x)),
    "id of an item": lambda x: x + shard_of(id([x][0])),
    "id as an item": as_an_item,
    "hash": lambda x: x + shard_of(hash(x)),
    "hash as a method": lambda x: x + shard_of(x.__hash__()),
    "id by another name": by_another_name,
    "id mapped": lambda x: x + shard_of(*map(id, [x])),
    "address mapped": lambda x: x + shard_of(*map(torch.Tensor.data_ptr, [x])),
    "a key": as_a_key,
    "a default key": as_a_default_key,
    "a key in a display": lambda x: x + shard_of(*{id(x): 1}),
    "a key in a comprehension": lambda x: x + shard_of(*{id(each): 1 for each in [x]}),
    "a member": as_a_member,
    "a member in a comprehension": lambda x: x + shard_of(*{id(each) for each in [x]}),
}


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("function", ESCAPES.values(), ids=ESCAPES)
def test_arithmetic_in_another_function(rand, function, warmup):
    fast = ug.graphed(function, warmup=warmup)
    for x in list(batches(rand, 3)) * 5:
        assert torch.equal(fast(x), function(x))
    assert fast.stats().replays >= 9


def test_a_containers_id(rand):
    function = lambda batch: batch["x"] + shard_of(id_of(batch))  # noqa: E731
    fast = ug.graphed(function)
    for batch in [{"x": x} for x in batches(rand, 2)] * 6:
        assert torch.equal(fast(batch), function(batch))
    assert fast.stats().replays >= 7


def test_an_address_that_is_printed(rand, capsys):
    def function(x):
        print(x.data_ptr())
        return x.sin()

    fast, given = ug.graphed(function), list(batches(rand, 2)) * 8
    for x in given:
        fast(x)
    assert capsys.readouterr().out.split() == [str(x.data_ptr()) for x in given]
    assert fast.stats().replays >= 8


@pytest.mark.parametrize(
    "address_in", [lambda a: a.data.ptr, lambda a: a.__cuda_array_interface__["data"][0]]
)
def test_an_address_that_is_an_attribute(rand, address_in):
    def function(x):
        array = SimpleNamespace(data=SimpleNamespace(ptr=in_a_library(x)))
        array.__cuda_array_interface__ = {"data": (in_a_library(x), False)}
        return x + shard_of(address_in(array))

    in_a_library = eval("lambda x: x.data_ptr()", {"__name__": "torch.nn.own"})
    fast = ug.graphed(function)
    for x in list(batches(rand, 2)) * 6:
        assert torch.equal(fast(x), function(x))
    assert fast.stats().replays >= 7


class Kernel:
    """Stands for a kernel of Triton's, which is launched as `kernel[grid](...)`."""

    def __getitem__(self, grid):
        return self

    def __call__(self, *args, **kwargs):
        pass


Kernel.__module__ = "triton.runtime.jit"
kernel = Kernel()


def launched(x):
    first = x.data_ptr() + 4
    kernel((1,), (first, x.data_ptr() if len(x) else 0), size=len(x))
    kernel[1](x.data_ptr(), 1 if first else 0, pointer=np.uint64(first))
    if first % 4:
        raise ValueError(f"{first} is not aligned")
    return x.sin()


TABLE, SEEN = {0: 1}, {0}


def looked_up(x):
    key = (x.data_ptr(), x.shape)
    count = TABLE[id(x)] if id(x) in TABLE else TABLE.get(key, 2)
    return x * count + (id(x) in SEEN)


def keyed(x):
    key = (x.data_ptr(),)
    key += (x[1:].data_ptr(), x.shape)
    return x * (key not in {()})


def with_an_effect(x):
    kernel(x.data_ptr())
    print("launched")
    return x.sin()


@pytest.mark.parametrize("function", [launched, looked_up, keyed, with_an_effect, copy.deepcopy])
def test_new_arrays_share_a_graph_after_launches_and_lookups(rand, function):
    program = lambda wrap: map(wrap(function), list(batches(rand, 10)))  # noqa: E731
    assert as_eager(program, replays=7).captures == 1


def test_new_arrays_share_a_graph_if_the_numbers_are_the_states(rand):
    def program(wrap):
        layer, cache = torch.nn.Linear(4, 4).to(rand(1).device), rand(4)

        def step(x, cache):
            numbers = address_of(layer.weight), id_of(layer), id_of(x.sin()), address_of(cache)
            return layer(x) + len([*numbers, id(layer.weight), hash((1, x.shape))])

        fast = wrap(step, static=["cache"])
        yield from (fast(x, cache) for x in list(batches(rand)))

    assert as_eager(program, replays=7).captures == 1


@pytest.fixture
def pointer_to(monkeypatch):
    """On `cpu`, ctypes would rule out a graph, since it could read a tensor's memory."""
    monkeypatch.setattr("unigraph_torch.semantics.raw_access", lambda *_: None)
    return lambda x: ctypes.c_void_p(x.data_ptr())


def test_a_pointer_that_is_read_back(rand, pointer_to):
    function = lambda x: x + shard_of(pointer_to(x).value)  # noqa: E731
    fast = ug.graphed(function)
    for x in list(batches(rand, 3)) * 5:
        assert torch.equal(fast(x), function(x))
    assert fast.stats().replays >= 9


def test_new_arrays_share_a_graph_if_a_pointer_is_only_launched(rand, pointer_to):
    function = lambda x: kernel(pointer_to(x)) or x.sin()  # noqa: E731
    program = lambda wrap: map(wrap(function), list(batches(rand, 10)))  # noqa: E731
    assert as_eager(program, replays=7).captures == 1
