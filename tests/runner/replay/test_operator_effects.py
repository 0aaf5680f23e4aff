"""An operator's effects happen once a call: in no trial, and also if it or a later one raises."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import embedding

import unigraph as ug
from twins import as_eager, batches, calls, mlp, signed
from unigraph.runner.replay import rollback

NUMBERS = itertools.count()


def custom(kernel, schema="(Tensor x) -> Tensor"):
    name = f"unigraph_effects::kernel{next(NUMBERS)}"
    return torch.library.custom_op(name, kernel, mutates_args=(), schema=schema)


def counted(total):
    def kernel(x):
        total.add_(1)
        return x * 2

    return custom(kernel)


def test_state_that_a_kernel_encloses_is_written_once_on_each_path(rand):
    def program(wrap):
        operator = counted(total := rand(4))
        fast = wrap(lambda x: y if (y := operator(x)).sum() > 0 else -y)
        yield from calls(fast, signed(rand, "+++--+-+--++"), total)

    as_eager(program, replays=8)


@pytest.mark.parametrize("verify", [0, 1])
def test_state_that_a_kernel_encloses_is_put_back_after_a_dry_run(rand, verify):
    def program(wrap):
        operator = counted(total := rand(4))
        yield from calls(
            wrap(lambda x: operator(x.sin().cos()) + x.tanh()), batches(rand, 5), total
        )

    as_eager(program, replays=4, verify=verify)


@pytest.mark.paths("native", "python")
def test_a_kernels_python_state_is_carried(rand):
    def program(wrap):
        state = SimpleNamespace(calls=0, log=[])

        def kernel(x):
            state.calls += 1
            state.log.append("called")
            return x * 2

        operator = custom(kernel)
        yield from calls(wrap(lambda x: operator(x) + 1), batches(rand, 10), state)

    as_eager(program, replays=5)


@pytest.mark.paths("native")
@pytest.mark.parametrize("read", [lambda x: int(x.argmax()), lambda x: int(x.tolist()[0] > 0)])
def test_a_kernel_that_reads_on_the_host_runs_eagerly(rand, read):
    def program(wrap):
        operator = custom(read, "(Tensor x) -> int")
        yield from calls(wrap(lambda x: x * operator(x.sin())), batches(rand))

    with pytest.warns(ug.UnigraphWarning):
        as_eager(program, replays=0)


@pytest.fixture
def on_cpu(choose):
    """On a GPU, a bad index ends the context."""
    choose("cpu")


def lookups(bad=9, count=12):
    return [
        (torch.tensor([bad if at == count - 3 else at % 5]), torch.zeros(1)) for at in range(count)
    ]


@pytest.mark.paths("native", "python")
@pytest.mark.parametrize("before", ["nothing", "read", "break", "breaks"])
def test_an_index_error_leaves_the_effects_before_it(on_cpu, before):
    def program(wrap):
        table, total, printed = torch.randn(5, 4), torch.zeros(4), []
        state = SimpleNamespace(begun=0, ended=0)

        @ug.eager
        def report(y):
            printed.append(y.tolist())
            return y, y + 1, "done"

        def step(ids, seen):
            state.begun += 1
            noise = torch.rand(4) + 1
            if before == "read" and noise.sum() > 0:
                noise = noise * 2
            for _ in range({"break": 1, "breaks": 2}.get(before, 0)):
                total.add_(noise)
                same, more, _ = report(noise)
                noise = same * more
            seen += 1
            total.add_(noise + torch.rand(4))
            rows = embedding(ids, table)
            state.ended += 1
            total.mul_(0.5)
            return rows

        yield from calls(wrap(step), lookups(), state, total, printed)

    as_eager(program, replays=7)


@pytest.mark.paths("native", "python")
@pytest.mark.parametrize("is_after_step", [False, True])
def test_an_index_error_beside_an_optimizers_step(on_cpu, is_after_step):
    def program(wrap):
        model, table = mlp(torch.randn), torch.randn(5, 4)
        optimizer = torch.optim.Adam(model.parameters())

        def step(ids, seen):
            optimizer.zero_grad()
            model(table if is_after_step else embedding(ids, table)).square().sum().backward()
            optimizer.step()
            seen += 1
            return embedding(ids, table)

        yield from calls(wrap(step), lookups(), list(model.parameters()))

    as_eager(program, replays=6)


REFUSING = {
    "as it parses": lambda x, number: x.new_full((2,), number * 1e18 * 1e18 * 30),
    "in its kernel": lambda x, number: x.new_full((2,), number * 22, dtype=torch.uint8),
    "after another": lambda x, number: (x.mul_(number).add_(1) * number).byte().fill_(number * 22),
}


@pytest.mark.paths("native", "python", "parallel")
@pytest.mark.parametrize("is_caught", [False, True])
@pytest.mark.parametrize("refusing", REFUSING.values(), ids=REFUSING)
def test_an_operator_refuses_a_number_that_was_read_after_a_step(
    rand, refusing, is_caught, monkeypatch, capsys
):
    monkeypatch.setattr(rollback, "_Rollback", lambda _: None)  # as on a GPU

    def program(wrap):
        model, state = mlp(rand), SimpleNamespace(steps=0, total=rand(4), errors=0)
        optimizer = torch.optim.Adam(model.parameters())

        def step(x, level):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
            state.steps += 1
            print("stepped")
            number = level.item()
            state.total.add_(x.add_(1))
            try:
                return refusing(x, number)
            except RuntimeError:
                if not is_caught:
                    raise
                state.errors += 1
                return state.total.mul_(2).sin()
            finally:
                print("done")

        levels = (rand(1).fill_(each) for each in [*range(1, 14), 5, 6])
        with torch.enable_grad():
            arguments = ((rand(4), level) for level in levels)
            yield from calls(wrap(step), arguments, state, list(model.parameters()))
        yield capsys.readouterr().out

    as_eager(program, replays=6, fallback="silent")


def test_an_index_error_keeps_a_borrowed_result_that_is_passed_back(on_cpu):
    def program(wrap):
        table = torch.arange(1, 6)
        fast, ids = wrap(lambda ids: (ids + 1, table[ids])), torch.tensor([0])
        for _ in range(5):
            ids, _ = fast(ids)
        yield from calls(fast, [ids])

    as_eager(program, replays=4, outputs="borrowed")


@pytest.mark.paths("native")
def test_a_number_that_an_operator_computes_from_values_is_checked(on_cpu):
    def program(wrap):
        is_aligned = torch._nested_tensor_from_mask_left_aligned
        fast = wrap(lambda x: x * is_aligned(x, x[..., 0] > 0))
        for signs in ([1, -1], [1, 1], [1, -1], [-1, 1], [1, -1]):
            yield fast(torch.tensor(signs).view(1, 2, 1))

    with pytest.warns(ug.UnigraphWarning, match="depends on a tensor's values"):
        as_eager(program, replays=3)


@pytest.mark.paths("native")
def test_a_capture_leaves_the_pool_to_a_replay_in_progress(on_cpu):
    x, pool, captures = torch.ones(4), ug.Pool(), []

    def capture():
        with ug.use_backend("cpu"), ug.graph(ug.CUDAGraph(), pool):
            captures.append((x + 5).mul_(x + 6).shape)

    def pause(_):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(capture).result()

    kernel = ug.Kernel("__global__ void pause(const float* x) {}", "pause", reference=pause)
    with ug.graph(ug.CUDAGraph(), pool) as graph:
        temporary = x + 1
        kernel(1, 1, temporary)
        y = temporary * 2
        del temporary
    graph.replay()
    assert y.tolist() == [4] * 4 and len(captures) == 1


@pytest.mark.paths("native", "python")
def test_threads_that_capture_while_others_replay(rand):
    model = mlp(rand).requires_grad_(False)

    def forward(x):
        y = model(x) * 2
        return y.sin() if y.sum() > 0 else y.cos()

    data = [[rand(1 + at % 3, 4) for at in range(30)] for _ in range(8)]
    fast = ug.graphed(forward, backend=ug.get_backend(), fallback="silent")
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda own: list(map(fast, own)), data))
    torch.testing.assert_close(results, [list(map(forward, own)) for own in data], rtol=0, atol=0)
    assert fast.stats().replays >= 100
