"""A function that could tell an argument from a copy gets the caller's own."""

import dataclasses
import weakref

import pytest
import torch

import unigraph as ug
from twins import as_eager, batches, replays

pytestmark = pytest.mark.paths("native", "python")


@dataclasses.dataclass(frozen=True)
class Mode:
    name: str


@dataclasses.dataclass(eq=False)
class Task:
    name: str


class Batch:
    def __init__(self, x):
        self.x = x


MAKERS = {
    "dataclass": lambda: Mode("train"),
    "tuple": lambda: tuple([0.9, 0.99]),  # noqa: C409
    "dict": lambda: {"scale": 2.0},
    "list": lambda: [1],
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_container_and_an_equal_one(rand, make):
    def program(wrap):
        special = make()
        fast = wrap(lambda x, given: x * 2 if given[0] is special else x * 3)
        for is_special in [0, 0, 0, 0, 1, 1, 1, 0, 1, 0, 1, 1]:
            yield fast(rand(4), [special if is_special else make()])

    as_eager(program, replays=10)


@replays(9)
def test_a_dataclass_that_is_compared_by_identity(wrap, rand):
    muted, loud = {Task("a")}, [Task("a")]
    fast = wrap(lambda x, task: x * (task in muted) + (task in loud))
    for _ in range(4):
        yield from (fast(rand(4), task) for task in (Task("a"), *muted, *loud))


def test_a_key_of_a_table_with_no_warm_up(rand):
    def program(wrap):
        scales = {(task := Task("a")): 2.0}
        fast = wrap(lambda x, task: x * scales[task])
        yield from (fast(x, task) for x in batches(rand))

    as_eager(program, replays=6, warmup=0)


def test_containers_in_the_state_share_a_graph_if_nothing_asks(rand):
    def program(wrap):
        data = [{"x": x} for x in batches(rand)]
        yield from map(wrap(lambda batch: batch["x"] / len(data)), data)

    assert as_eager(program, replays=7).captures == 1


def test_a_padded_call_tells_a_container(rand):
    def program(wrap):
        train = Mode("train")
        fast = wrap(lambda x, mode: x * 2 if mode is train else x * 3)
        yield from (fast(rand(5), Mode("train") if at < 12 else train) for at in range(18))

    as_eager(program, replays=8, buckets=ug.Buckets([8], dim=0), fallback="silent")


@pytest.mark.parametrize("name", [id, hash, repr, lambda each: {(id(each), 0): 0}])
def test_a_result_that_names_a_new_object(rand, name):
    def program(wrap):
        fast = wrap(lambda batch: (batch.x.sin(), name(batch)))
        yield from (fast(batch := Batch(x))[1] == name(batch) for x in batches(rand, 12))

    as_eager(program, replays=None, fallback="silent")


@replays(8)
def test_a_result_that_is_an_address(wrap, rand):
    fast = wrap(lambda x: (x.sin(), x.data_ptr()))
    yield from (fast(x)[1] == x.data_ptr() for x in list(batches(rand, 2)) * 6)


@replays(12)
def test_a_table_by_address(wrap, rand):
    known, others = [rand(4), rand(4)], list(batches(rand, 12))
    scales = {(each.data_ptr(), 4): at + 2 for at, each in enumerate(known)}
    fast = wrap(lambda x: x * scales.get((x.data_ptr(), len(x)), 7))
    yield from map(fast, [*others[:6], *known * 4, *others[6:]])


@replays(8)
def test_an_address_that_is_also_the_states(wrap, rand):
    buffer = rand(4)
    fast = wrap(lambda x: x * (2 if x.data_ptr() == buffer.data_ptr() else 3))
    yield from map(fast, [*batches(rand, 4), *(buffer[:] for _ in range(4)), *batches(rand, 2)])


QUESTIONS = {
    "offset": lambda x: x + x.storage_offset(),
    "as_strided": lambda x: x.as_strided((2,), (1,), 0) + 1,
    "as_strided by keyword": lambda x: x.as_strided((2,), (1,), storage_offset=0) + 1,
    "is a view": lambda x: x + x._is_view(),
    "base": lambda x: x + (1 if x._base is None else x._base.sum()),
    "looked up": lambda x: x + (getattr(x, "_base", None) is None),
    "storage": lambda x: x + x.untyped_storage().nbytes(),
}


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("question", QUESTIONS.values(), ids=QUESTIONS)
def test_views_among_whole_arrays(rand, question, warmup):
    def program(wrap):
        fast, lasting = wrap(question), rand(12)[8:]
        yield from map(fast, [rand(12)[4:8], *batches(rand, 5), *[lasting] * 4, rand(12)[4:8]])

    as_eager(program, replays=7, warmup=warmup)


def test_views_replay_if_their_place_changes_no_answer(rand):
    def program(wrap):
        fast = wrap(lambda x: x.as_strided((3, 2), (1, 1)) + x.data_ptr() % 16)
        yield from (fast(rand(64)[4 * at :][:4]) for at in range(8))

    assert as_eager(program, replays=7).captures == 1


def test_a_frameworks_own_test_of_identity(rand):
    """Self-attention projects with one matrix product, and any other attention with several."""

    def program(wrap):
        attention = torch.nn.MultiheadAttention(64, 4, batch_first=True).to(rand(1).device).eval()
        memory = rand(2, 9, 64)
        fast = wrap(lambda query: attention(query, memory, memory, need_weights=False)[0])
        yield from map(fast, [*(rand(2, 9, 64) for _ in range(4)), *[memory] * 4, rand(2, 9, 64)])

    as_eager(program, replays=7)


def in_a_framework(source):
    return eval(source, {"__name__": "torch.nn.own"})


@pytest.mark.parametrize(
    "source",
    [
        "lambda x, y: x * (2 if x is y else 3)",
        "lambda x, y: x * (2 if x.data_ptr() == y.data_ptr() else 3)",
        "lambda x, y: x * (2 if x.is_set_to(y) else 3)",
        "lambda x, y: x + x.storage_offset()",
        "lambda x, y: x + x.untyped_storage().nbytes()",
        "lambda x, y: x + (x._base is None)",
    ],
)
def test_a_question_in_a_frameworks_code(rand, source):
    def program(wrap):
        ask, state = in_a_framework(source), rand(12)[8:]
        fast = wrap(lambda x: ask(x, state))
        yield from map(fast, [*batches(rand, 4), *[state] * 4, *batches(rand, 2)])

    as_eager(program, replays=8)


@pytest.mark.parametrize("has_array", [False, True])
@pytest.mark.parametrize("order", [[0] * 4 + [1] * 4 + [0, 1], [1] * 4 + [0] * 4 + [1, 0]])
def test_one_tuple_as_two_arguments(rand, has_array, order):
    def program(wrap):
        pair = (rand(4) if has_array else 1, 2)
        fast = wrap(lambda x, one, other: x * (2 if one is other else 3) + one[0])
        yield from (fast(rand(4), pair, pair if is_same else (*pair, 0)[:2]) for is_same in order)

    as_eager(program, replays=7)


def through_a_variable(x):
    address = x.data_ptr() + 4
    return x + (address & 63)


ARITHMETIC = {
    "remainder": lambda x: x + x.data_ptr() % 64,
    "large remainder": lambda x: x + x.data_ptr() % 4096,
    "odd remainder": lambda x: x + x.data_ptr() % 7,
    "shift": lambda x: x + (x.data_ptr() >> 4) % 8,
    "variable": through_a_variable,
    "id": lambda x: x + id(x) % 1009,
    "hash": lambda x: x + hash(x) % 1009,
}


@pytest.mark.parametrize("function", ARITHMETIC.values(), ids=ARITHMETIC)
def test_arithmetic_on_an_address_or_an_id(rand, function):
    fast, whole = ug.graphed(function), rand(64)
    for x in [whole[4 * at :][:4] for at in range(3)] * 5:
        assert torch.equal(fast(x), function(x))
    assert fast.stats().replays >= 9


def test_arithmetic_on_a_containers_id(rand):
    function = lambda batch: batch["x"] + id(batch) % 1009  # noqa: E731
    fast = ug.graphed(function)
    for batch in [{"x": x} for x in batches(rand, 2)] * 6:
        assert torch.equal(fast(batch), function(batch))
    assert fast.stats().replays >= 7


def test_new_arrays_share_a_graph_if_arithmetic_cannot_tell_them_apart(rand):
    def program(wrap):
        def step(x, name, alignment=64):
            # No `assert`, which pytest would rewrite into calls through variables.
            if not (x.data_ptr() % alignment == 0 and x.data_ptr() + 4 * len(x) > 0):
                raise ValueError
            return x + hash(name) % 5 + (ring.ptr + 1) % 3 + (id(ring) % 8)

        ring, fast = Batch(None), wrap(step)
        ring.ptr = 0
        yield from (fast(x, "train") for x in list(batches(rand)))

    assert as_eager(program, replays=7).captures == 1


def test_a_dataclass_that_the_state_knows_only_weakly(rand):
    @dataclasses.dataclass(eq=False)
    class Request:
        x: torch.Tensor

    def program(wrap):
        special = Request(rand(4))
        temperatures = weakref.WeakKeyDictionary({special: 2.0})
        fast = wrap(lambda request: request.x / temperatures.get(request, 1.0))
        for request in [*(Request(rand(4)) for _ in range(6)), special, special]:
            yield fast(request)

    as_eager(program, replays=4)
