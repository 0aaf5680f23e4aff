"""An eager function that starts to reach an argument through its own state, once calls replay."""

import pytest
import torch

import unigraph as ug
from twins import as_eager, batches, calls, exactly, mlp, unseen

pytestmark = pytest.mark.paths("native", "python")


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


def giving(touch):
    return lambda x: (x.sin(), touch(x), x.cos(), touch(x[1:]), touch([x]), x.tan())


def writing_unseen(touch):
    return lambda x: (x.data.add_(1), touch(), x.data.add_(1).sin(), touch())


@pytest.mark.parametrize("make", [reading, writing, giving, writing_unseen])
@pytest.mark.parametrize("way", ["plain", "opaque", "inference", "borrowed", "pool", "view"])
def test_no_version_counter_shows_its_write(rand, request, make, way):
    if way == "opaque":
        request.getfixturevalue("opaque")
    options = {"borrowed": {"outputs": "borrowed"}, "pool": {"pool": ug.Pool()}}.get(way, {})
    new = (lambda size: rand(size + 2)[2:]) if way == "view" else rand
    program = reaching(rand, make, lambda x: x.data.mul_(2).clone(), new)
    with torch.inference_mode(way == "inference"):
        as_eager(program, replays=7, **options)


@pytest.mark.parametrize(
    "pack",
    [lambda x: x, lambda x: x[1:], lambda x: x.data, lambda x: x.view(torch.int32)],
    ids=["whole", "view", "data", "bits"],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_it_uses_the_argument_both_as_given_and_through_its_state(rand, pack, is_nested):
    def program(wrap):
        late, seen = [], []

        @ug.eager
        def touch(given):
            given = given["x"] if is_nested else given
            for each in late:
                given.add_(1)
                each.neg_()
                seen.append(given.clone())
            return given

        fast = wrap(lambda x: touch({"x": pack(x.mul_(2))} if is_nested else pack(x)) + x.sum())
        for at, x in enumerate(batches(rand)):
            late[:] = [x] * (at >= 4)
            yield fast(x), x
        yield seen

    as_eager(program, replays=7)


def test_it_may_keep_the_argument(rand):
    def program(wrap):
        kept, is_keeping = [], []
        keep = ug.eager(lambda x: kept.extend([x, x[1:]] * len(is_keeping)))
        fast = wrap(lambda x: (keep(x.mul_(2)), x.add_(1).sin()))
        for at, x in enumerate(batches(rand)):
            is_keeping[:] = [True] * (at >= 4)
            yield fast(x), kept, any(each is x for each in kept)

    as_eager(program, replays=7)


def test_it_returns_a_view_of_the_second_of_two_neighbours(rand):
    def program(wrap):
        tail = ug.eager(lambda x, y: y[1:])
        fast = wrap(lambda x, y: tail(x, y) * 2)
        yield from (fast(whole[:2], whole[200:]) for whole in (rand(204) for _ in range(8)))

    as_eager(program, replays=7)


def test_a_result_that_lies_beside_the_argument_runs_eagerly(rand):
    def program(wrap):
        beside = ug.eager(lambda x: x.as_strided((2,), (1,), 1))
        fast = wrap(lambda x: beside(x) * 2)
        yield from (fast(whole[:2]) for whole in batches(rand))

    with pytest.warns(ug.UnigraphWarning):
        as_eager(program, replays=0)


@pytest.mark.parametrize("is_opaque", [False, True])
def test_a_borrowed_result_is_passed_back(rand, request, is_opaque):
    if is_opaque:
        request.getfixturevalue("opaque")

    def program(wrap):
        halve = ug.eager(lambda x: x.div_(2).sum())
        fast, x = wrap(lambda x: (x.sin() + 1) * halve(x) + x.cos()), rand(4)
        for _ in range(8):
            yield (x := fast(x))

    as_eager(program, replays=7, outputs="borrowed")


@pytest.mark.parametrize("is_opaque", [False, True])
def test_it_reaches_a_result_that_is_passed_back(rand, request, is_opaque):
    if is_opaque:
        request.getfixturevalue("opaque")

    def program(wrap):
        late, seen = [], []
        touch = ug.eager(lambda: seen.extend(each.mul_(2).clone() for each in late))
        fast, x = wrap(lambda x: ((y := x.sin() + 1), touch(), y + x.cos())[-1]), rand(4)
        for at in range(8):
            late[:] = [x] * (at >= 4)
            yield (x := fast(x))
        yield seen

    as_eager(program, replays=7, outputs="borrowed")


def test_a_result_that_cannot_be_passed_back_stays_borrowed(rand):
    touch = ug.eager(lambda: None)
    fast = ug.graphed(lambda x: (x.sin(), touch(), x.long())[-1], outputs="borrowed")
    *_, one, other = map(fast, batches(rand))
    assert one.data_ptr() == other.data_ptr()


def test_another_graphs_borrowed_result_runs_eagerly(rand):
    def program(wrap):
        late, seen, pool = [], [], ug.Pool()
        touch = ug.eager(lambda: seen.extend(each.clone() for each in late))
        second = wrap(lambda x: (x.sin() + 1, x.cos(), touch(), x.tan()), pool=pool)
        first = wrap(lambda x: x.exp().neg().exp(), pool=pool, outputs="borrowed")
        for at, x in enumerate(batches(rand, 10)):
            late[:] = [first(x) if at in (5, 6, 7) else x]
            yield second(late[0])
        yield seen

    with pytest.warns(ug.UnigraphWarning, match="an argument is a borrowed result"):
        assert as_eager(program, replays=7).eager_calls == 3


def test_a_shared_pool_may_be_empty(rand):
    def in_place(touch):
        return lambda x: (x.add_(1), touch(), x.mul_(3), None)[-1]

    as_eager(reaching(rand, in_place), replays=7, pool=ug.Pool())


def test_a_host_call_writes_the_argument(rand, opaque, capsys):
    class Label:
        def __str__(self):
            return "".join(str(each.data.mul_(2).tolist()) for each in late)

    late, label = [], Label()

    def step(x):
        y = x.add_(1).sin()
        print(label)
        return y + x

    def program(wrap):
        fast = wrap(step)
        for at, x in enumerate(batches(rand, 10)):
            late[:] = [x] * (at >= 6)
            yield fast(x), x
        yield capsys.readouterr().out

    as_eager(program, replays=6)


@pytest.mark.parametrize("first", [0, 5])
@pytest.mark.parametrize("is_hook", [False, True])
def test_it_holds_the_gradients(rand, first, is_hook):
    def program(wrap):
        model, held = mlp(rand), []
        optimizer = torch.optim.Adam(model.parameters())
        for each in model.parameters():
            each.grad = torch.zeros_like(each)

        def clip(*_):
            for each in held:
                each.clamp_(-0.1, 0.1)

        if is_hook:
            optimizer.register_step_pre_hook(clip)
        clip = ug.eager(clip)

        def step(x):
            optimizer.zero_grad(set_to_none=False)
            model(x).square().sum().backward()
            if not is_hook:
                clip()
            optimizer.step()

        fast = wrap(step)
        for at, x in enumerate(batches(rand, 10)):
            held[:] = [each.grad.view(-1) for each in model.parameters() if at >= first]
            with torch.enable_grad():
                fast(x)
            yield exactly(list(model.parameters()))

    as_eager(program, replays=5)


@pytest.mark.parametrize("is_raising", [False, True])
def test_it_changes_a_list_among_the_arguments(rand, is_raising):
    def program(wrap):
        late = []

        @ug.eager
        def touch():
            for each in late:
                each.reverse()
                if is_raising:
                    raise ValueError("reversed")

        fast = wrap(lambda pair: (pair[0].sin(), touch(), pair[0].cos()))
        for at in range(8):
            pair = [rand(4), rand(4)]
            late[:] = [pair] * (at == 5)
            yield from calls(fast, [pair])

    as_eager(program, replays=6)


@pytest.mark.parametrize(
    "given",
    [None, lambda x: x, lambda x: x.view(2, 2), torch.sin],
    ids=["state", "argument", "view", "temporary"],
)
def test_to_reshape_an_array_is_an_error(rand, given):
    late = []
    touch = ug.eager(lambda x: [(x if given else each).t_() for each in late].clear())
    fast = ug.graphed(lambda x: (touch(y := given(x) if given else x), y.sin()))
    for _ in range(4):
        fast(rand(2, 2))
    late.append(rand(2, 2))
    with pytest.raises(ug.CaptureError, match="reshaped"), pytest.warns(ug.UnigraphWarning):
        fast(late[0])


def test_the_arrays_that_it_is_given_are_reused(rand):
    touch = ug.eager(lambda *_: None)

    def layers(x, count):
        y = x.sin()
        for _ in range(count):
            touch(x, y)
            y = y.cos()
        return y

    def reserved(count):
        fast = ug.graphed(layers)
        for _ in range(3):
            fast(rand(1 << 19), count)
        assert fast.stats().replays == 2
        return fast.stats().bytes

    assert reserved(12) == reserved(3)


held_by_operator = []


def clip_held(x: torch.Tensor) -> torch.Tensor:
    for each in held_by_operator:
        each.clamp_(-0.1, 0.1)
    return x.clone()


clipping_operator = torch.library.custom_op("test_caller_arrays::clip", clip_held, mutates_args=())

# Nothing shows this kernel's code or state, as for one in C++.
library = torch.library.Library("test_caller_arrays", "FRAGMENT")
library.define("clip_natively(Tensor x) -> Tensor")
library.impl("clip_natively", unseen(clip_held), "CompositeExplicitAutograd")


@pytest.mark.parametrize("first", [0, 5])
@pytest.mark.parametrize("name", ["clip", "clip_natively"])
def test_a_split_operator_holds_the_gradients(rand, first, name):
    clip = clipping_operator if name == "clip" else torch.ops.test_caller_arrays.clip_natively

    def program(wrap):
        model = mlp(rand)
        for each in model.parameters():
            each.grad = torch.zeros_like(each)

        def step(x):
            model(x).square().sum().backward()
            return clip(x), model[0].bias.grad.sin()

        fast = wrap(step)
        for at, x in enumerate(batches(rand, 10)):
            held_by_operator[:] = [e.grad.view(-1) for e in model.parameters() if at >= first]
            with torch.enable_grad():
                yield exactly((fast(x), list(model.parameters())))
        held_by_operator.clear()

    as_eager(program, replays=5, split_ops=[clip])
