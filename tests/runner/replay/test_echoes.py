"""An eager function that returns a tuple or a container which it was given."""

import itertools
from collections import namedtuple
from types import SimpleNamespace

import pytest

import unigraph as ug
from twins import as_eager, exactly, falls_back, replays

pytestmark = pytest.mark.paths("native", "python")

Pair = namedtuple("Pair", "first second")

FORMS = {
    "tuple": lambda a, b: (a, b),
    "named tuple": Pair,
    "list": lambda a, b: [a, b],
    "dict": lambda a, b: {"a": a, "b": b},
    "object": lambda a, b: SimpleNamespace(a=a, b=b),
}


def is_unchanged(old, new):
    return old is new


def items_of(state):
    state = vars(state) if type(state) is SimpleNamespace else state
    return state.values() if type(state) is dict else state


@pytest.mark.parametrize("holds", ["arrays", "numbers", "arrays that are replaced"])
@pytest.mark.parametrize("form", FORMS)
def test_it_comes_back_in_a_later_replay(rand, form, holds):
    def program(wrap):
        calls, make = itertools.count(1), FORMS[form]

        @ug.eager
        def update(state):
            if next(calls) % 20 == 5:
                return state
            return make(*(e * 2 if "replaced" in holds else e for e in items_of(state)))

        def function(x):
            state = make(1, 2) if holds == "numbers" else make(x, x.sin())
            return x + 1 if is_unchanged(state, update(state)) else x - 1

        fast = wrap(function)
        yield from (fast(rand(4)) for _ in range(27))

    assert as_eager(program, replays=22).captures == 1


@pytest.mark.parametrize("form", ["tuple", "list", "dict"])
def test_the_callers_own_comes_back_within_a_result(rand, form):
    def program(wrap):
        calls, make = itertools.count(1), FORMS[form]

        @ug.eager
        def update(x, *, options):
            state = options["state"]
            return x * 2, [state if next(calls) == 5 else make(*items_of(state))]

        fast = wrap(lambda x, state: update(x + 1, options={"shape": (1, 2), "state": state}))
        for _ in range(8):
            y, (new,) = fast(rand(4), state := make(rand(1), 2))
            yield exactly((y, new, new is state))

    as_eager(program, replays=5)


@replays(5)
def test_a_list_that_comes_back_later_is_changed(wrap, rand):
    calls = itertools.count(1)
    update = ug.eager(lambda items: items if next(calls) == 5 else list(items))

    def function(x):
        items = [x.sin()]
        update(items).append(x)
        return sum(items)

    fast = wrap(function)
    yield from (fast(rand(4)) for _ in range(8))


@replays(5)
def test_a_list_is_changed_and_comes_back(wrap, rand):
    calls = itertools.count(1)

    @ug.eager
    def update(sizes, shape):
        if next(calls) != 5:
            return [1], (shape[0], shape[1])
        sizes.append((3, 4))
        return sizes, shape

    def function(x):
        sizes, shape = [1], (len(x), 2)
        new = update(sizes, shape)
        return x * len(sizes) + is_unchanged(sizes, new[0]) + 2 * is_unchanged(shape, new[1])

    fast = wrap(function)
    yield from (fast(rand(4)) for _ in range(8))


@pytest.mark.parametrize("form", FORMS)
def test_it_always_comes_back_and_nothing_can_tell(rand, form):
    def program(wrap):
        make, hook = FORMS[form], ug.eager(lambda _, state: state)
        fast = wrap(lambda x: hook(state := make(x.sin(), 2), state))
        yield from (exactly(fast(rand(4))) for _ in range(6))

    assert not as_eager(program, replays=5).reasons


@replays(5)
def test_another_tuple_comes_back_than_in_the_warm_up(wrap, rand):
    calls = itertools.count(1)
    choose = ug.eager(lambda made, passed: passed if next(calls) == 5 else made)
    fast = wrap(lambda x, state: (x + 1, choose((state[0], state[1]), state)))
    yield from (fast(rand(4), state := (rand(1), 2))[1] is state for _ in range(8))


@replays(5)
def test_a_new_tuple_is_compared_with_the_given_one(wrap, rand):
    update = ug.eager(lambda state: (state[0] * 2, state[1]))
    fast = wrap(lambda x, state: x + 1 if update(state) is state else x - 1)
    yield from (fast(rand(4), (rand(1), 2)) for _ in range(6))


@falls_back("returns a tuple or a container that it is given")
def test_a_list_that_comes_back_in_the_warm_up_is_compared(wrap, rand):
    hook = ug.eager(lambda items: items)
    fast = wrap(lambda x: x + 1 if is_unchanged(items := [x], hook(items)) else x - 1)
    yield from (fast(rand(4)) for _ in range(4))


@falls_back("returns a tuple or a container that it is given")
def test_a_list_that_comes_back_in_the_warm_up_is_returned_twice(wrap, rand):
    hook = ug.eager(lambda items: items)
    fast = wrap(lambda x: (items := [x + 1], hook(items)))
    yield from (is_unchanged(*fast(rand(4))) for _ in range(4))
