"""Host code that reaches a tensor's memory never sees a capture's made-up values."""

import copy
import ctypes
import io
import pickle
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.utils.dlpack import to_dlpack

import unigraph as ug
from twins import as_eager, batches, calls
from unigraph_torch.host_traffic import raw_access

pytestmark = pytest.mark.paths("native")


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def load(data):
    return torch.load(io.BytesIO(data))


def incremented(y):
    host = y.cpu()
    host.apply_(lambda value: value + 1)
    return host


def cleared(y):
    host = y.cpu()
    ctypes.memset(host.data_ptr(), 0, 4)
    return host


def swapped(y):
    host = y.cpu()
    host.untyped_storage().byteswap(torch.float32)
    return host.view(torch.int32)


def written_by_numpy(y):
    host = y.cpu()
    np.from_dlpack(host)[0] = 5
    return host


def packed(y):
    lengths = (y[:2] > 0).long().cpu() + 1
    sequence = rnn.pack_padded_sequence(y.view(2, 2), lengths, enforce_sorted=False)
    return rnn.pad_packed_sequence(sequence)[0]


# Each has the use, what makes its result comparable, and the reason that `cpu` gives.
USES = {
    "save": (saved, load, "it calls torch.serialization.save"),
    "pickle": (pickle.dumps, pickle.loads, "untyped_storage hands"),
    "byteswap": (swapped, None, "untyped_storage hands"),
    "from_dlpack": (lambda y: float(np.from_dlpack(y.cpu()).sum()), None, "__dlpack__ hands"),
    "write_by_dlpack": (written_by_numpy, None, "__dlpack__ hands"),
    "to_dlpack": (lambda y: torch.from_dlpack(to_dlpack(y.cpu())).tolist(), None, "to_dlpack"),
    "read_by_address": (
        lambda y: ctypes.string_at((h := y.cpu()).data_ptr(), h.nbytes),
        None,
        "data_ptr",
    ),
    "write_by_address": (cleared, None, "data_ptr"),
    "apply_": (incremented, None, "apply_ reads"),
    "map_": (lambda y: y.cpu().map_(y.cos().cpu(), max), None, "map_ reads"),
    "share_memory_": (lambda y: y.cpu().share_memory_(), None, "share_memory_ reads"),
    "lengths": (packed, None, "_pack_padded_sequence reads"),
}


def stays_right(device, rand, use, read, reason):
    """On a GPU, a copy on the host is followed for as long as its values stay the same."""

    def program(wrap):
        fast, same = wrap(lambda x: use(x.sin())), rand(4)
        for x in (*[same] * 4, *batches(rand, 6)):
            yield read(fast(x)) if read else fast(x)

    stats = as_eager(program, replays=0 if device.type == "cpu" else None, fallback="silent")
    assert reason in str(stats.reasons) if device.type == "cpu" else stats.reasons or stats.replays


@pytest.mark.parametrize("name", USES)
def test_a_use_of_a_results_memory(device, rand, name):
    stays_right(device, rand, *USES[name])


def test_a_storages_bytes_are_read_through_operators(rand):
    def program(wrap):
        fast, same = wrap(lambda x: x.sin().untyped_storage().tolist()), rand(2)
        yield from (fast(x) for x in (*[same] * 4, *batches(rand, 3)))

    as_eager(program, replays=3, fallback="silent")


def test_safetensors_of_a_result(device, rand):
    safetensors = pytest.importorskip("safetensors.torch")
    stays_right(device, rand, lambda y: safetensors.save({"y": y}), safetensors.load, "hand")


@pytest.mark.parametrize("way", ["backward", "grad"])
def test_a_read_in_a_gradient_hook(device, rand, way):
    def program(wrap):
        weight = rand(4).requires_grad_()

        def step(x):
            seen, hidden = [], weight * 2
            hidden.register_hook(lambda gradient: seen.extend(gradient.tolist()))
            loss, weight.grad = (hidden * x).sum(), None
            loss.backward() if way == "backward" else torch.autograd.grad(loss, weight)
            return seen

        with torch.enable_grad():
            yield from calls(wrap(step), batches(rand))

    assert as_eager(program, replays=0, fallback="silent").reasons


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y * (y.untyped_storage().data_ptr() == y[1:].untyped_storage().data_ptr()),
        lambda y: y * y.untyped_storage().nbytes(),
        lambda y: torch.from_dlpack(y) + 1,
        copy.deepcopy,
    ],
    ids=["aliasing", "size", "from_dlpack", "deepcopy"],
)
def test_what_reads_no_values_is_replayed(rand, use):
    def program(wrap):
        fast = wrap(lambda x: use(x.sin()))
        yield [fast(x) for x in batches(rand, 5)]

    as_eager(program, replays=4)


def test_a_tensor_that_pytorch_fills_on_the_host_keeps_its_values(choose):
    choose("cpu")

    def program(wrap):
        targets = torch.randint(1, 4, (2, 3))

        def loss(x):
            mean = nn.functional.ctc_loss(x.log_softmax(2), targets, [6, 5], [3, 2])
            return sum((mean * scale).sin() for scale in range(9))  # which reuses the pool

        fast = wrap(loss)
        yield [fast(torch.randn(6, 2, 4)) for _ in range(4)]

    as_eager(program, replays=3)


def test_only_an_extension_that_links_to_pytorch_can_take_tensors(monkeypatch):
    for name, file in (("linked", torch._C.__file__), ("apart", np.random.mtrand.__file__)):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        monkeypatch.setitem(sys.modules, f"{name}.core", core := ModuleType("core"))
        core.__file__ = file
    assert "it calls linked" in raw_access((), {"apart", "linked"})
    assert raw_access((), {"apart"}) is None


def encoder(device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2).to(device).eval()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoders_padded_rows_are_zero(device, rand):
    def program(wrap):
        model = encoder(device)
        mask = torch.tensor([[0, 0, 0, 1], [0, 0, 1, 1]], device=device).bool()
        fast = wrap(lambda x: model(x, src_key_padding_mask=mask))
        for _ in range(5):
            yield (y := fast(rand(2, 4, 8)))
            assert not y[mask].any()

    stats = as_eager(program, replays=0, fallback="silent")
    assert stats.reasons and (device.type != "cpu" or "nested" in str(stats.reasons))


@pytest.mark.parametrize("warmup", [0, 1])
def test_attention_keeps_its_fast_path(device, rand, warmup):
    def program(wrap):
        model = encoder(device)
        attention = model.layers[0].self_attn
        fast = wrap(lambda x: (model(x), attention(x, x, x)))
        yield [fast(rand(2, 5, 8)) for _ in range(4)]

    hook = sys.getprofile()
    as_eager(program, replays=2, warmup=warmup)
    assert sys.getprofile() is hook


def test_a_capture_by_hand_keeps_the_fast_path_and_still_sees_reads(choose):
    choose("cpu")
    model, x = encoder("cpu").requires_grad_(False), torch.randn(2, 5, 8)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = model(x)
    graph.replay()
    assert torch.equal(y, model(x)) and "_transformer_encoder" in graph.describe().nodes[0].name
    with pytest.raises(ug.CaptureError, match="tolist"), ug.graph(ug.CUDAGraph()):
        model(x).tolist()
