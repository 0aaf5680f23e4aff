"""A call that cannot be graphed whole has graphs for its modules."""

import contextlib
import copy
import gc
import os
import pickle
import signal
import sys
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import unigraph as ug
from twins import as_eager, freeze
from unigraph.backend import diversion
from unigraph.runner.cache.judge import Judge
from unigraph.runner.parts import part
from unigraph.runner.policy import thresholds

pytestmark = pytest.mark.paths("native", "python")


def sparsely(x):
    """No graph can hold this."""
    return x.to_sparse().to_dense()


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.25), nn.Tanh(), nn.Linear(4, 4))


class Selector(nn.Module):
    """Cannot be graphed, though its head can."""

    def __init__(self):
        super().__init__()
        self.head = block()

    def forward(self, x):
        return sparsely(self.head(x))


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.selector = block(), Selector()

    def forward(self, x):
        return self.selector(self.backbone(x))

    def twice(self, x):
        return self(x).sum() + sparsely(self.backbone(x)).sum()


def detector(rand):
    return Detector().to(rand(1).device)


def replaying(stats):
    return {path for path, each in stats.parts.items() if each.replays}


def quietly(program, **options):
    return as_eager(program, replays=0, fallback="silent", **options)


def test_modules_replay_from_the_outermost_down(rand):
    def program(wrap):
        fast = wrap(detector(rand))
        yield from [fast(rand(5, 4)) for _ in range(16)]

    with pytest.warns(ug.UnigraphWarning) as caught:
        stats = as_eager(program, replays=0)
    assert replaying(stats) == {"backbone", "selector.head"}
    assert stats.parts["backbone"].replays >= 12 and stats.parts["selector"].reasons
    (warning,) = caught
    assert "Detector runs eagerly" in str(warning.message)
    assert "These parts replay: backbone, selector.head." in str(warning.message)
    assert warning.filename == __file__
    assert "backbone: 1" in str(stats)


def test_forward_and_backward_of_a_step(rand):
    def program(wrap):
        model = detector(rand)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        with torch.enable_grad():
            yield from [step(rand(5, 4)) for _ in range(24)]
        yield from model.parameters()

    stats = quietly(program)
    assert replaying(stats) == {"model.backbone", "model.selector.head"}
    assert stats.parts["model.backbone"].backward_replays >= 5


@pytest.mark.parametrize("form", ["method", "through", "forward"])
def test_methods(rand, form):
    def program(wrap):
        model = detector(rand)
        if form == "forward":
            model.forward = wrap(model.forward)
        call = {"method": lambda: wrap(model.twice), "through": lambda: wrap(model).twice}
        fast = call.get(form, lambda: model)()
        yield from [fast(rand(5, 4)) for _ in range(24)]

    assert replaying(quietly(program)) >= {"backbone", "selector.head"}


def test_a_function_that_is_refused_for_its_arguments(rand):
    def program(wrap):
        model = block().to(rand(1).device)
        fast = wrap(lambda x, sparse: model(x) + sparse.to_dense())
        yield from [fast(rand(5, 4), rand(5, 4).to_sparse()) for _ in range(10)]

    assert replaying(quietly(program)) == {"model"}


def test_changes_to_a_parts_state_are_seen(rand):
    def program(wrap):
        model = detector(rand)
        fast = wrap(model)
        changes = (
            model.eval,
            lambda: model.backbone[0].weight.mul_(2),
            lambda: model.backbone.register_forward_hook(lambda *given: given[2] + 1),
            lambda: model.backbone.__setitem__(2, nn.Sigmoid()),
            lambda: setattr(model, "backbone", block().to(rand(1).device)),
        )
        for change in changes:
            yield from [fast(rand(5, 4)) for _ in range(10)]
            change()
        yield from [fast(rand(5, 4)) for _ in range(30)]

    assert quietly(program).parts["backbone"].replays >= 5


def test_a_part_within_a_part_is_guarded(rand):
    """The outer part's calls of the inner one pass through the inner one's stand-in."""

    def program(wrap):
        inner = nn.LeakyReLU(0.1)
        outer = nn.Sequential(nn.Linear(4, 4), inner).to(rand(1).device)
        fast = wrap(lambda x: (inner(x), outer(x), sparsely(x)))
        for slope in (0.1, 0.5, 0.9):
            inner.negative_slope = slope
            yield from [fast(rand(5, 4)) for _ in range(12)]

    assert len(replaying(quietly(program))) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(rand, reentrant):
    def program(wrap):
        first, second = (block().to(rand(1).device) for _ in range(2))

        @wrap
        def step(x):
            y = checkpoint(second, first(x), use_reentrant=reentrant)
            sparsely(y).sum().backward()

        with torch.enable_grad():
            for _ in range(12):
                step(rand(5, 4))
                yield [each.grad.clone() for each in (*first.parameters(), *second.parameters())]

    assert "first" in replaying(quietly(program))


def test_nothing_is_left_on_the_modules_and_copies_notice_nothing(rand):
    model, seen = detector(rand).eval(), []
    before = [list(vars(each)) for each in model.modules()]

    def function(x, fails):
        seen[:] = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.copy(model.backbone)
        if fails:
            raise KeyError
        return sparsely(model.backbone(x))

    fast, x = ug.graphed(function, fallback="silent"), rand(5, 4)
    for _ in range(12):
        fast(x, False)
    with pytest.raises(KeyError):
        fast(x, True)
    assert replaying(fast.stats()) == {"model.backbone"}
    assert [list(vars(each)) for each in model.modules()] == before
    assert all(list(vars(each)) == before[1] for each in (seen[0].backbone, seen[1].backbone))
    assert torch.equal(seen[2](x), model.backbone(x))


@pytest.mark.parametrize("form", ["function", "method"])
def test_code_that_reads_a_modules_attributes_sees_its_own(rand, form):
    class Inspected(Detector):
        def counted(self, x):
            return sparsely(self(x)) * sum(len(vars(each)) for each in self.modules())

    def program(wrap):
        model = Inspected().to(rand(1).device).eval()
        fast = wrap(model).counted if form == "method" else wrap(model.counted)
        yield [fast(rand(5, 4)) for _ in range(12)]

    assert "backbone" in replaying(quietly(program))


def test_a_wrapper_that_calls_a_part_guards_all_that_it_runs(rand):
    model, x = detector(rand).eval(), rand(5, 4)
    inner = ug.graphed(lambda x: model.backbone(x) + 1, fallback="raise")
    fast = ug.graphed(lambda x: sparsely(model.backbone(x) + inner(x)), fallback="silent")
    for turn in range(24):
        if turn == 12:
            model.backbone[2].register_forward_hook(lambda module, args, result: result * 2)
        with torch.no_grad():
            assert torch.equal(fast(x), model.backbone(x) + (model.backbone(x) + 1))
    assert inner.stats().replays >= 12 and replaying(fast.stats()) == {"model.backbone"}


def test_a_diversion_costs_other_functions_no_capture(rand):
    model, other, x = detector(rand).eval(), block().to(rand(1).device).eval(), rand(5, 4)
    inner = ug.graphed(other, fallback="raise")
    fast = ug.graphed(lambda x: sparsely(inner(model.backbone(x))), fallback="silent")
    with torch.no_grad():
        for _ in range(12):
            assert torch.equal(fast(x), inner(model.backbone(x)))
    assert (inner.stats().captures, replaying(fast.stats())) == (1, {"model.backbone"})


def test_a_method_may_call_a_module_that_is_compiled_whole(rand):
    class Checked(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) + 1

    class Model(nn.Linear):
        def run(self, x):
            return compiled(self(x))

    device, x = rand(1).device, rand(5, 4)
    model, layer = Model(4, 4).to(device), Checked(4, 4).to(device)
    compiled = torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)
    fast = ug.graphed(model)
    with torch.no_grad():
        assert all(torch.equal(fast.run(x), layer(model(x))) for _ in range(6))
    assert fast.stats().replays >= 4


def shifted(graph, _):
    """A compiler whose results can be told from those of the code that it is given."""
    return lambda *args: [each + 1 for each in graph(*args)]


class Interrupted(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        torch._dynamo.graph_break()
        return y.tanh()

    def run(self, x, others):
        return self(sparsely(x)), [each(x) for each in others]


@pytest.mark.parametrize("inner", ["module", "function"])
@pytest.mark.parametrize("outer", ["method", "parts"])
def test_a_compiled_call_of_a_diverted_module_stays_compiled(rand, outer, inner):
    def program(wrap):
        torch.compiler.reset()
        model, others = Interrupted(4, 4).to(rand(1).device), []
        fast = wrap(model).run if outer == "method" else wrap(lambda x, _: model.run(x, others))
        given = others if outer == "method" else None
        with torch.no_grad():
            yield [fast(rand(5, 4), given) for _ in range(8)]
            target = model if inner == "module" else lambda x: model(x) * 2
            others.append(torch.compile(target, backend=shifted))
            yield [fast(rand(5, 4), given) for _ in range(4)]

    stats = as_eager(program, replays=None, fallback="silent")
    assert stats.replays if outer == "method" else replaying(stats)


def test_another_threads_calls_are_plain(rand):
    model, x, results = block().to(rand(1).device).eval(), rand(5, 4), []

    def elsewhere():
        with torch.no_grad():
            results.append(model(x))

    def function(x):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        return sparsely(model(x))

    fast = ug.graphed(function, fallback="silent")
    for _ in range(12):
        fast(x)
    assert 0 < fast.stats().parts["model"].replays < fast.stats().parts["model"].calls < 12
    assert len(results) == 12 and all(torch.equal(each, model(x)) for each in results)


def test_a_module_that_is_an_argument_can_die(rand):
    fast = ug.graphed(lambda model, x: model(x), fallback="silent")
    model = detector(rand)
    for _ in range(20):
        fast(model, rand(5, 4))
    assert "model.backbone" in replaying(fast.stats())
    weight = weakref.ref(model.backbone[0].weight)
    del model
    gc.collect()
    fast(detector(rand), rand(5, 4))
    gc.collect()
    assert weight() is None


def test_parts_share_one_pool(rand):
    layers = [block().to(rand(1).device) for _ in range(4)]
    fast = ug.graphed(lambda x: [sparsely(each(x)) for each in layers], fallback="silent")
    for _ in range(8):
        fast(rand(5, 4))
    stats = fast.stats()
    assert len(replaying(stats)) == 4
    assert {each.bytes for each in stats.parts.values()} == {stats.bytes} != {0}
    fast.clear()
    assert not fast.stats().parts and not fast.stats().bytes


def test_parts_share_one_budget(rand, monkeypatch):
    monkeypatch.setattr(thresholds, "GRACE", 0.05)
    layers = [nn.Sequential(nn.Tanh()) for _ in range(40)]
    fast = ug.graphed(lambda x: [sparsely(each(x)) for each in layers], fallback="silent")
    counts = []
    for _ in range(3):
        for _ in range(6):
            fast(rand(5, 4))
        counts.append(len(replaying(fast.stats())))
    assert 0 < counts[0] < 15 and counts[0] < counts[-1]


def test_a_part_that_does_not_pay_goes_back_to_eager(rand, monkeypatch):
    monkeypatch.setattr(thresholds, "REPLAYS_BEFORE_TIMING", 8)
    monkeypatch.setattr(part, "Judge", lambda is_wanted: Judge(is_wanted=True))
    monkeypatch.setattr(Judge, "tolerance", property(lambda _: 0, lambda *_: None), raising=False)

    def program(wrap):
        model = block().to(rand(1).device)
        fast = wrap(lambda x: sparsely(model(x)))
        yield from [fast(rand(5, 4)) for _ in range(80)]

    stats = quietly(program)
    assert 0 < stats.parts["model"].replays < 40 and not stats.bytes
    assert any("no faster" in each for each in stats.parts["model"].reasons)


def test_raise_still_raises(rand):
    fast = ug.graphed(detector(rand), fallback="raise")
    with pytest.raises(ug.CaptureError):
        for _ in range(4):
            fast(rand(5, 4))
    assert not fast.stats().parts


def test_frozen_parts_go_on_and_none_is_added(rand):
    model = detector(rand)
    fast = ug.graphed(model, fallback="silent")
    for _ in range(16):
        fast(rand(5, 4))
    fast.freeze()
    before = fast.stats().parts["backbone"]
    for rows in (5, 6, 6, 6, 6, 5):
        fast(rand(rows, 4))
    after = fast.stats().parts["backbone"]
    assert (after.replays, after.captures) == (before.replays + 2, before.captures)


def test_a_wrapped_module_within_keeps_its_own_graph(rand):
    model = detector(rand)
    model.backbone = inner = ug.graphed(model.backbone)
    fast = ug.graphed(model, fallback="silent")
    for _ in range(20):
        fast(rand(5, 4))
    assert replaying(fast.stats()) == {"selector.head"}
    assert inner.stats().captures == 1 and inner.stats().replays >= 12


def test_a_function_with_no_modules_warns_at_once(rand):
    fast = ug.graphed(sparsely)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            fast(rand(4))
    assert len(caught) == 1 and "These parts" not in str(caught[0].message)


def test_explain_lists_the_parts(rand):
    found = ug.explain(detector(rand), rand(5, 4))
    assert found.blockers and found.parts["backbone"] == found.parts["selector.head"] == "replays"
    assert found.parts["selector"].startswith("runs eagerly: ")
    assert "Its parts:" in str(found)


def test_beam_search_replays_its_decoder(rand):
    transformers = pytest.importorskip("transformers")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    each = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
    tokens = {"pad_token_id": 1, "decoder_start_token_id": 1}
    config = transformers.MarianConfig(vocab_size=64, d_model=16, **each, **tokens)

    def program(wrap):
        device = rand(1).device
        translate = wrap(transformers.MarianMTModel(config).to(device).eval().generate)
        for length in (5, 7, 6, 9, 8):
            ids = torch.randint(3, 60, (2, length), device=device)
            outputs = {"return_dict_in_generate": True, "output_logits": True}
            yield translate(
                ids, num_beams=2, min_new_tokens=14, max_new_tokens=14, **outputs
            ).logits

    assert quietly(program).parts["self"].replays >= 12


def test_a_frozen_call_may_change_its_parts_state(rand):
    def program(wrap):
        layer = nn.Sequential(nn.LeakyReLU())

        @wrap
        def function(x):
            for layer[0].negative_slope in (0.2, 0.3):
                x = layer(x)
            return sparsely(x)

        yield from [function(rand(5, 4)) for _ in range(24)]
        freeze(function)
        yield from [function(rand(5, 4)) for _ in range(4)]

    assert quietly(program).parts["layer"].replays >= 20


@pytest.mark.parametrize("end", ["stats", "clear", "freeze", "__sizeof__"])
def test_a_short_run_does_not_lose_its_warning(rand, end):
    with pytest.warns(ug.UnigraphWarning, match="runs eagerly") as caught:
        fast = ug.graphed(detector(rand))
        for _ in range(3):
            fast(rand(5, 4))
        getattr(fast, end)()
        assert caught or end == "__sizeof__"
        del fast
        gc.collect()
    assert len(caught) == 1


def test_an_interrupt_at_any_line_ends_the_diversion(rand, monkeypatch):
    # Unlike a signal, a tracer can raise as a `with` ends, and so leave its lock taken for good.
    monkeypatch.setattr(diversion, "_lock", threading.RLock())
    model, x = detector(rand).eval(), rand(5, 4)
    before, fast = nn.Module.__call__.__code__, ug.graphed(model, fallback="silent")
    for _ in range(17):
        fast(x)

    def trace(frame, event, _):
        nonlocal left
        if frame.f_globals["__name__"] != "unigraph.backend.diversion":
            return None
        if event == "line" and not (left := left - 1):
            raise KeyboardInterrupt
        return trace

    for lines in range(1, 90):
        left, usual = lines, sys.gettrace()
        sys.settrace(trace)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                fast(x)
        finally:
            sys.settrace(usual)
        assert nn.Module.__call__.__code__ is before
    assert torch.equal(fast(x), model(x)) and fast.stats().parts["backbone"].replays >= 12


def test_a_step_that_freezes_a_module_for_a_while(rand):
    """Its capture fails while the module is frozen, and has to undo that."""

    def program(wrap):
        maker, critic = (block().to(rand(1).device) for _ in range(2))

        @wrap
        def step(x):
            critic.requires_grad_(False)
            sparsely(critic(maker(x))).sum().backward()
            critic.requires_grad_(True)
            critic(x).sum().backward()

        with torch.enable_grad():
            for _ in range(16):
                step(rand(5, 4))
        yield [each.grad for each in (*maker.parameters(), *critic.parameters())]

    assert replaying(quietly(program)) == {"maker", "critic"}


def test_a_detached_result_can_be_detached_in_place(rand):
    class Detaching(nn.Module):
        def forward(self, x):
            return x.detach(), x + 1

    def program(wrap):
        layer = Detaching()
        fast = wrap(lambda x: layer(sparsely(x))[0].detach_())
        yield from [fast(rand(5, 4)) for _ in range(10)]

    assert replaying(quietly(program)) == {"layer"}


def test_calls_that_raise_do_not_hold_the_warning_back(rand):
    model, divisor = detector(rand), [1]
    fast = ug.graphed(lambda x: model(x).sum() + 1 // divisor[0])
    with pytest.warns(ug.UnigraphWarning, match="These parts replay"):
        for divisor[0] in [1] * 3 + [0] * 16:
            with contextlib.suppress(ZeroDivisionError):
                fast(rand(5, 4))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_childs_calls_are_plain(rand):
    class Model(nn.Identity):
        def run(self, x, then):
            return self(x) * 2, then()

    def begin_diversion():  # as a thread that the fork meets midway
        with diversion._lock:
            has_begun.set()
            has_forked.wait(30)

    def fork():
        (thread := threading.Thread(target=begin_diversion)).start()
        has_begun.wait(30)
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(5)
                calls = fast.stats().calls
                os._exit(0 if model(3) == 3 and fast.stats().calls == calls else 1)
            finally:
                os._exit(2)
        has_forked.set(), thread.join()
        return os.waitpid(child, 0)[1]

    has_begun, has_forked = threading.Event(), threading.Event()
    fast, x = ug.graphed(model := Model()), rand(4)
    for then in (int, int, int, fork):
        doubled, status = fast.run(x, then)
        assert torch.equal(doubled, x * 2) and status == 0
    assert fast.stats().replays >= 2
