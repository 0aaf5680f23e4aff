"""How the cpu backend records Paddle's operators. The conformance suite has the layers."""

import copy
import functools
import threading

import numpy as np
import pytest

import unigraph as ug
from unigraph.testing.paddle_layers import bits_of, paddle_for, random_tensor
from unigraph.testing.programs import affine, captured, on_thread, run_program


@pytest.fixture
def paddle(choose):
    yield from paddle_for(choose("cpu"))


def check(paddle, function, replays=3, shape=(2, 4), **options):
    fast = ug.graphed(function, **options)
    for _ in range(4):
        x = random_tensor(paddle, *shape)
        assert bits_of(fast(x)) == bits_of(function(x))
    assert fast.stats().replays == replays


def assigned(p, x):
    y = x * 2
    y[0] = 1
    y[:, 1] = x[:, 2]
    y[y > 1] = 0.0
    return y.reshape_([4, 2]).scale_(3)


OPERATORS = {
    "reflected": lambda p, x: 2 ** (1 - x) / 3 % 2 * (x > 0).astype("float32"),
    "assignment": assigned,
    "constants": lambda p, x: x + p.arange(4, dtype="float32") * p.full([2, 1], 3.0),
    "shape": lambda p, x: x.reshape([p.shape(x)[1], -1]) + p.shape(x)[0].item(),
    "indices": lambda p, x: (p.take_along_axis(x, x.argsort(1), 1), x[x.argmax(0)]),
    "integers": lambda p, x: 100 // (x.abs().astype("int64") + 1),
    "several results": lambda p, x: (*p.topk(x, 2), *p.split(x + 1, 2, 1), p.concat([x, x])),
    "einsum": lambda p, x: p.einsum("ij,kj->ik", x, x),
    "an alias in a module": lambda p, x: p.linalg.matmul(x, x.T),
    "bfloat16": lambda p, x: x.astype("bfloat16"),
    "nothing": lambda p, x: (x[:0] + 1, x + 1),
    "a kernel between": lambda p, x: affine(p.empty_like(x), x.exp(), 2, n=8) + 1,
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_replay(paddle, name):
    check(paddle, functools.partial(OPERATORS[name], paddle))


def test_a_shape_may_be_a_result(paddle):
    fast, x = ug.graphed(lambda x: (x + 1).shape), paddle.ones([2, 4])
    assert [(type(each), each) for each in map(fast, [x] * 3)] == [(type(x.shape), [2, 4])] * 3
    assert fast.stats().replays == 2


WRITES = {
    "add_": lambda p, state, x: state.add_(x),
    "a view": lambda p, state, x: state[:, 1].scale_(3),
    "an item": lambda p, state, x: state.__setitem__(0, state[1] + x[0]),
    "copy_": lambda p, state, x: state.copy_(state + x, False),
    "assign": lambda p, state, x: p.assign(state + x, state),
    "set_value": lambda p, state, x: state.set_value(state + x),
    "the argument": lambda p, state, x: x.add_(state),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_happens_in_each_replay_and_not_in_the_capture(paddle, name):
    write = functools.partial(WRITES[name], paddle)
    mine = random_tensor(paddle, 2, 4), random_tensor(paddle, 2, 4)
    eagers = [each.clone() for each in mine]
    graph, fast = captured(lambda: write(*mine)), ug.graphed(functools.partial(write, mine[0]))
    for call in (graph.replay, graph.replay, *[lambda: fast(mine[1])] * 3):
        assert bits_of(mine) == bits_of(eagers)
        call()
        write(*eagers)
    assert (bits_of(mine), fast.stats().replays) == (bits_of(eagers), 2)


@pytest.mark.filterwarnings("ignore:When training")
def test_batch_norms_statistics_move_once_for_each_call(paddle):
    layer = paddle.nn.BatchNorm1D(4)
    twin, fast = copy.deepcopy(layer), ug.graphed(layer)
    for _ in range(4):
        x = random_tensor(paddle, 3, 4)
        assert bits_of([fast(x), *layer.parameters()]) == bits_of([twin(x), *twin.parameters()])
    assert fast.stats().replays == 2  # the layer's first call sets an attribute


READS = {
    "item": lambda x: x.sum().item(),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "bool": lambda x: bool(x.sum() > 0),
    "float": lambda x: float(x.sum()),
    "int": lambda x: int(x.sum()),
    "tolist": lambda x: x.tolist(),
    "str": str,
}


@pytest.mark.parametrize("name", READS)
def test_a_capture_by_hand_refuses_a_read_as_on_a_gpu(paddle, name):
    x = random_tensor(paddle, 2, 4)
    with pytest.raises(ug.CaptureError, match=r"test_paddle_rehearsed.py.*read on the host"):
        captured(lambda: READS[name](x))


REFUSED = {
    "to_tensor": (lambda p, x: p.to_tensor([1.0]).add_(x[0, :1]), "uploaded"),
    "set_value": (lambda p, x: (x + 0).set_value(np.ones((2, 4), "float32")) or 1, "uploaded"),
    "a mask": (lambda p, x: x[x > 0].sum(), "on the host"),
    "nonzero": (lambda p, x: p.nonzero(x > 0).shape[0], "on the host"),
    "unique": (lambda p, x: p.unique(x.round()).sum(), "on the host"),
    "a slice's end": (lambda p, x: x[:, : x[0].argmax() + 1].sum(), "on the host"),
    "a range's end": (lambda p, x: p.arange(x[0].argmax() + 1).shape[0], "on the host"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_the_host_is_refused_as_on_a_gpu(paddle, name):
    (needs_host, cause), x = REFUSED[name], random_tensor(paddle, 2, 4)
    with pytest.raises(ug.CaptureError, match=f"test_paddle_rehearsed.py.*{cause}"):
        captured(lambda: needs_host(paddle, x))
    with pytest.warns(ug.UnigraphWarning, match=cause):
        check(paddle, lambda x: x + needs_host(paddle, x), replays=0)


def test_a_backward_is_refused_before_it_runs(paddle):
    layer, x = paddle.nn.Linear(4, 4), random_tensor(paddle, 2, 4)
    with paddle.enable_grad(), pytest.raises(ug.CaptureError, match="run_backward"):
        captured(lambda: layer(x).sum().backward())
    assert layer.weight.grad is None


def test_gradients_that_the_function_turns_on_stay_eager(paddle):
    layer = paddle.nn.Linear(4, 4)

    def function(x):
        with paddle.enable_grad():
            return layer(x)

    fast = ug.graphed(function)
    with pytest.warns(ug.UnigraphWarning, match="gradients"):
        assert not any(fast(paddle.ones([4])).stop_gradient for _ in range(4))


def test_only_plain_dropout_may_draw_in_a_capture(paddle):
    x, dropout = paddle.ones([64]), paddle.nn.functional.dropout
    paddle.seed(1)
    expected = [bits_of(dropout(x)) for _ in range(2)]
    paddle.seed(1)
    with pytest.raises(ug.CaptureError, match="random numbers"):
        captured(lambda: paddle.rand([4]))
    with ug.graph(ug.CUDAGraph()) as graph:
        y = dropout(x)
    assert [(graph.replay(), bits_of(y))[1] for _ in range(2)] == expected


def test_an_operator_that_cannot_be_seen_is_never_left_out(paddle):
    add_, total = functools.partial(paddle._C_ops.add_), paddle.zeros([2])
    fast = ug.graphed(lambda x: add_(total, x) * 2)
    with pytest.warns(ug.UnigraphWarning, match="bypass the rehearsal"):
        results = [fast(paddle.ones([2])).tolist() for _ in range(6)]
    assert (results, fast.stats().replays) == ([[2 * n] * 2 for n in range(1, 7)], 0)
    with pytest.raises(ug.CaptureError, match="add bypassed the rehearsal"):
        captured(lambda: add_(total, total))
    check(paddle, lambda x: x + total, shape=(2,))


def test_an_eager_break_runs_between_rehearsed_segments(paddle):
    @ug.eager
    def scaled(x):
        return x * float(x.max())

    check(paddle, lambda x: scaled(x + 1).exp())


def test_a_branch_is_taken_by_each_replays_values(paddle):
    check(paddle, lambda x: ug.cond(x.sum() > 0, lambda: x + 1, lambda: x * 3))


def replaceable(paddle):
    owners = (paddle, paddle._C_ops, paddle._legacy_C_ops, paddle.Tensor, paddle.linalg)
    return [dict(vars(each)) for each in owners], paddle.get_flags("FLAGS_low_precision_op_list")


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_the_stand_ins_are_put_back_on_any_exit(paddle, error):
    def fails(x):
        assert replaceable(paddle) != before
        raise error

    before, x = replaceable(paddle), paddle.ones([2])
    for call in (
        ug.graphed(fails),
        ug.graphed(fails, warmup=0),
        lambda x: captured(lambda: fails(x)),
    ):
        with pytest.raises(error):
            call(x)
        assert replaceable(paddle) == before


def test_another_threads_operators_run_at_once(paddle):
    x, other = paddle.ones([2]), paddle.ones([2])
    with ug.graph(ug.CUDAGraph()) as graph:
        x.add_(x)
        assert on_thread(lambda: other.add_(other + 1).tolist()) == [3, 3]
    graph.replay()
    assert (x.tolist(), other.tolist()) == ([2, 2], [3, 3])


def test_threads_get_their_own_results(paddle):
    layer, results = paddle.nn.Linear(4, 4), {}
    fast, arguments = ug.graphed(layer), [random_tensor(paddle, 2, 4) for _ in range(4)]

    def call(at):
        with paddle.no_grad():
            results[at] = [fast(arguments[at]) for _ in range(3)]

    threads = [threading.Thread(target=call, args=(at,)) for at in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert [bits_of(results[at]) for at in range(4)] == [[bits_of(layer(x))] * 3 for x in arguments]
    assert fast.stats().replays == 11


def test_a_failed_self_test_turns_the_rehearsal_off(paddle):
    code = """
        import paddle
        from unigraph_paddle import private
        private.operator_methods = list
        fast = ug.graphed(lambda x: x + 1)
        print([fast(paddle.full([1], n, "int32")).item() for n in range(3)], fast.stats().replays)
    """
    result = run_program(ug.get_backend(), code)
    assert result.stdout.strip() == "[1, 2, 3] 0", result.stderr


def test_pytorch_and_paddle_each_keep_their_own_modes(paddle):
    torch = pytest.importorskip("torch")
    layer, linear = paddle.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    fast = ug.graphed(linear)
    for _ in range(4):
        x = torch.randn(2, 4)
        mine, eagers = (torch.autograd.grad(f(x).sum(), linear.weight)[0] for f in (fast, linear))
        assert torch.equal(mine, eagers)
    assert fast.stats().replays >= 2
    check(paddle, layer)  # PyTorch's gradients are on, and Paddle's off
    with paddle.enable_grad(), torch.no_grad(), pytest.warns(ug.UnigraphWarning, match="no_grad"):
        check(paddle, layer, replays=0)


def test_one_capture_records_pytorch_and_paddle(paddle):
    torch = pytest.importorskip("torch")
    ours, theirs = paddle.ones([2]), torch.ones(2)
    graph = captured(lambda: (ours.add_(ours), theirs.add_(theirs)))
    assert (ours.tolist(), theirs.tolist()) == ([1, 1], [1, 1])
    graph.replay()
    assert (ours.tolist(), theirs.tolist()) == ([2, 2], [2, 2])
    fast = ug.graphed(lambda x: (theirs.add_(1), x + ours)[1])
    assert [fast(paddle.full([2], n)).tolist() for n in range(4)] == [[n + 2] * 2 for n in range(4)]
    assert (theirs.tolist(), fast.stats().replays) == ([6, 6], 3)


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_method_may_call_its_layer_through_to_static(paddle, full_graph):
    class Model(paddle.nn.Linear):
        def run(self, x):
            return self(x), static(x)

    def doubled(x):
        return model(x) * 2

    model = Model(4, 4)
    static = paddle.jit.to_static(doubled, full_graph=full_graph, backend=None)
    fast, batches = ug.graphed(model), [random_tensor(paddle, 2, 4) for _ in range(5)]
    results = [list(map(bits_of, fast.run(x))) for x in batches]
    assert results == [list(map(bits_of, model.run(x))) for x in batches]
    assert fast.stats().replays >= 3


def test_a_call_with_no_tensor_follows_those_with_one(paddle):
    fast, x = ug.graphed(lambda x: x * 2, fallback="silent"), random_tensor(paddle, 2, 4)
    assert all(bits_of(fast(x)) == bits_of(x * 2) for _ in range(3))
    assert (fast(1.5), fast(()), bits_of(fast(x))) == (3.0, (), bits_of(x * 2))
    assert fast.stats().replays >= 3
