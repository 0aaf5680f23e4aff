"""Containers whose classes have methods of their own come through a graph as they are."""

import enum
import gc
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

from twins import as_eager, replays

pytestmark = pytest.mark.paths("native", "python")


class Ring(list):
    def __getitem__(self, at):
        return super().__getitem__((at + 1) % len(self))

    def __iter__(self):
        return (self[at] for at in range(len(self)))


class WithPrivateKeys(dict):
    def __iter__(self):
        return (key for key in dict.keys(self) if key[0] != "_")


class DotDict(dict):
    __slots__ = ()
    __getattr__ = dict.get


@dataclass(slots=True)
class Forwarding:
    fields: dict

    def __getattr__(self, name):
        return self.fields[name]


ARGUMENTS = {
    "a ring": (lambda x: Ring([x, x * 2, x * 3]), lambda frames: frames[0]),
    "private keys": (lambda x: WithPrivateKeys(x=x, _by=2.0), lambda b: b["x"] * b.get("_by", 1)),
    "a dict with slots": (lambda x: DotDict(x=x), lambda batch: batch.x),
    "a dataclass with slots": (lambda x: Forwarding({"x": x}), lambda batch: batch.x),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_argument_that_shows_other_contents_than_it_stores(rand, name):
    make, take = ARGUMENTS[name]

    def program(wrap):
        fast = wrap(lambda given: take(given) * 2)
        yield from (fast(make(rand(4))) for _ in range(6))

    as_eager(program, replays=4)


@replays(4)
def test_a_named_tuple_that_unpacks_as_a_pair(wrap, rand):
    class Output(NamedTuple):
        y: torch.Tensor
        h: torch.Tensor
        extra: torch.Tensor

        def __iter__(self):
            return iter((self.y, self.h))

    fast = wrap(lambda x: Output(x + 1, x + 2, x + 3))
    yield from (fast(rand(4)).extra for _ in range(6))


@replays(3)
def test_no_copy_of_an_argument_is_finalized(wrap, rand):
    freed = []

    @dataclass
    class Request:
        x: torch.Tensor

        def __del__(self):
            freed.append(True)

    fast, request = wrap(lambda request: request.x * 2), Request(rand(4))
    for _ in range(6):
        yield fast(request), gc.collect() * 0, len(freed)


@replays(3)
def test_a_dataclass_on_a_deque_keeps_its_items(wrap, rand):
    @dataclass(eq=False)
    class History(deque):
        scale: float

    history = History(2.0)
    history.append(rand(4))
    fast = wrap(lambda x, history: x + history[0] * history.scale)
    yield from (fast(rand(4), history) for _ in range(6))


@replays(6)
def test_members_of_an_enum_that_is_a_dataclass(wrap, rand):
    @dataclass
    class Setting:
        scale: float

    class Mode(Setting, enum.Enum):
        FAST = 1.0
        SLOW = 2.0

    fast = wrap(lambda x, mode: x * (2 if mode is Mode.FAST else 3))
    yield from (fast(rand(4), mode) for mode in [*Mode] * 6)
