"""An eager function that starts to reach an argument through its own state, once calls replay."""

import pytest
import torch

import unigraph as ug
from twins import as_eager, batches
from unigraph.capture.program import Program

pytestmark = pytest.mark.paths("native", "python")


@pytest.fixture
def opaque(monkeypatch):
    monkeypatch.setattr(Program, "has_untraced_nodes", lambda _: True)


def reaching(rand, make, action=lambda x: x.mul_(2).clone(), new=None):
    """Return a program whose function, `make(touch)`, has `touch` act on its later arguments."""

    def program(wrap):
        late, seen = [], []
        fast = wrap(make(ug.eager(lambda *_: seen.extend(map(action, late)))))
        for at, x in enumerate(batches(new or rand)):
            late[:] = [x] * (at >= 4)
            yield fast(x), x
        yield seen

    return program


def reading(touch):
    return lambda x: (x.sin(), touch(), touch(), x.cos(), touch(), x.tan())


def writing(touch):
    return lambda x: (x.add_(1), touch(), touch(), x.add_(1).sin(), touch(), touch())


@pytest.mark.parametrize("make", [reading, writing])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_it_writes_the_argument(rand, request, make, is_opaque):
    if is_opaque:
        request.getfixturevalue("opaque")
    as_eager(reaching(rand, make), replays=7)


def test_it_writes_a_view(rand):
    as_eager(reaching(rand, reading, new=lambda size: rand(size, 3)[:, 1]), replays=7)


def test_it_writes_an_inference_tensor_that_the_graph_reads(rand):
    with torch.inference_mode():
        as_eager(reaching(rand, reading), replays=7)


def test_it_reads_an_inference_tensor_that_the_graph_writes(rand):
    with torch.inference_mode():
        as_eager(reaching(rand, writing, torch.clone), replays=7)


def test_it_reads_among_opaque_kernels(rand, opaque):
    as_eager(reaching(rand, writing, torch.clone), replays=7)


def test_it_finds_what_another_eager_function_has_written(rand):
    halve = ug.eager(lambda x: x.div_(2).sum())
    as_eager(reaching(rand, lambda touch: lambda x: (halve(x), touch(), x.sin())), replays=7)


def test_its_write_outlasts_an_error(rand):
    def program(wrap):
        late = []

        @ug.eager
        def touch():
            if late:
                raise ValueError(late.pop().mul_(2).tolist())

        fast = wrap(lambda x: (x.add_(1), touch(), x.new_ones(1), touch(), x.add_(1))[2])
        for at, x in enumerate(batches(rand)):
            late[:] = [x] * (at == 5)
            try:
                yield fast(x), x
            except ValueError as error:
                yield error.args, x

    as_eager(program, replays=6)


def test_a_write_beside_the_argument_leaves_its_copy_alone(rand):
    def program(wrap):
        late = []
        halve = ug.eager(lambda x: [x.div_(2).sum(), *(each.add_(1) for each in late)][0])
        fast = wrap(lambda x: halve(x) + x)
        for whole in batches(rand):
            late[:] = [whole[2:]]
            yield fast(whole[:2]), whole

    as_eager(program, replays=7)


def test_two_arguments_that_are_one_array_are_written_once(rand):
    def program(wrap):
        halve = ug.eager(lambda x: x.div_(2).sum())
        fast = wrap(lambda x, y: halve(x) + y)
        yield from ((fast(x, x.view(2, 2)), x) for x in batches(rand))

    as_eager(program, replays=7)


@pytest.mark.parametrize(
    ("action", "cause"), [(torch.Tensor.neg_, "both as given"), (torch.Tensor.t_, "reshaped")]
)
def test_what_no_copy_can_mend_is_an_error(rand, action, cause):
    late = []

    @ug.eager
    def touch(x):
        for each in late:
            action(each)
            x.mul_(2) if cause == "both as given" else None

    fast = ug.graphed(lambda x: (touch(x), x.sin()))
    for _ in range(4):
        fast(rand(2, 2))
    late.append(rand(2, 2))
    with pytest.raises(ug.CaptureError, match=cause), pytest.warns(ug.UnigraphWarning):
        fast(late[0])
