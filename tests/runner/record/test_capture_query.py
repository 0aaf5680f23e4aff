"""Code that asks whether a capture is running takes its eager path, and so keeps eager's bits."""

import threading

import pytest
import torch
from torch.cuda import is_current_stream_capturing

import unigraph as ug
from twins import as_eager, batches, signed

pytestmark = pytest.mark.paths("native")


@pytest.fixture(autouse=True)
def query(device, monkeypatch):
    if device.type == "cpu":  # where PyTorch's own raises
        monkeypatch.setattr(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda: False)
    usual = torch.cuda.graphs._cuda_isCurrentStreamCapturing
    yield
    assert torch.cuda.graphs._cuda_isCurrentStreamCapturing is usual


def calling(function, rand):
    return lambda wrap: map(wrap(function), batches(rand))


def test_the_eager_path_is_captured_with_its_reads(rand):
    def function(x):
        if not is_current_stream_capturing() and x.isfinite().all():
            return x * 3
        return x + x + x + 1

    as_eager(calling(function, rand), replays=7)


def test_code_whose_eager_path_cannot_be_captured_runs_eagerly(rand):
    """Its two paths agree until an element is negative."""

    def function(x):
        if is_current_stream_capturing():
            return x * 2
        ug.to_numpy(x)
        return x.abs() * 2

    with pytest.warns(ug.UnigraphWarning, match="to_numpy"):
        as_eager(lambda wrap: map(wrap(function), signed(rand, "++++++--")), replays=0)


def test_pytorch_itself_and_captures_by_hand_get_the_truth(gpu):
    inside = {"__name__": "torch.optim.new", "ask": is_current_stream_capturing}
    exec("def scaled(x): return x * (2 + ask())", inside)
    fast, x = ug.graphed(inside["scaled"]), torch.ones(1, device=gpu)
    assert [fast(x).item() for _ in range(2)] == [2, 3]
    with ug.graph(ug.CUDAGraph()):
        x += 1
        assert is_current_stream_capturing()


def test_another_thread_on_the_captured_stream_gets_the_truth(gpu, monkeypatch):
    from unigraph_torch import capture_query

    answers = []

    def ask(stream):
        with torch.cuda.stream(stream):
            answers.append(is_current_stream_capturing())

    hiding = type("Observer", (), {"capturing": True, "reveals_capture": False})()
    with ug.graph(ug.CUDAGraph()), capture_query.answering(hiding, is_rehearsal=False):
        torch.ones(1, device=gpu)
        ask(stream := torch.cuda.current_stream())
        (thread := threading.Thread(target=ask, args=[stream])).start()
        thread.join()
    assert answers == [False, True]


SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["ViT", "Llama", "Bert"])
def test_transformers_have_eagers_bits(device, name, dtype):
    transformers = pytest.importorskip("transformers")
    more = {"image_size": 64} if name == "ViT" else {"vocab_size": 100, "use_cache": False}

    def program(wrap):
        config = getattr(transformers, f"{name}Config")(**SIZES, **more)
        fast = wrap(getattr(transformers, f"{name}Model")(config).to(device, dtype).eval())
        for at in range(12):
            if name == "ViT":
                yield fast(torch.randn(2, 3, 64, 64).to(device, dtype)).last_hidden_state
                continue
            mask = torch.ones(2, 48, dtype=torch.long)
            mask[1, 40:] = at % 2  # with no padding, attention gets no mask
            ids = torch.randint(100, (2, 48)).to(device)
            yield fast(input_ids=ids, attention_mask=mask.to(device)).last_hidden_state

    as_eager(program, replays=8)
