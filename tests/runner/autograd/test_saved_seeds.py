"""A graphed module's backward finds the random numbers of its captured forward, however it runs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import unigraph as ug
from twins import as_eager

pytestmark = pytest.mark.paths("native")
KERNELS = {
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
    "efficient, in halves": (SDPBackend.EFFICIENT_ATTENTION, torch.float16),
    "flash": (SDPBackend.FLASH_ATTENTION, torch.bfloat16),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, torch.bfloat16),
    "math": (SDPBackend.MATH, torch.float32),
}


def attention(x):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), dropout_p=0.3)


def trained(function, dtype=torch.float32):
    def program(wrap):
        fast = wrap(function)
        with torch.enable_grad():
            for _ in range(6):
                x = torch.randn(2, 2, 32, 64, device="cuda", dtype=dtype, requires_grad=True)
                y = fast(x)
                yield y.detach(), torch.autograd.grad(y.square().sum(), x)

    return program


@pytest.mark.parametrize("name", KERNELS)
def test_attention_with_dropout(gpu, name):
    kernel, dtype = KERNELS[name]
    with sdpa_kernel(kernel):
        assert as_eager(trained(attention, dtype), replays=5).backward_replays == 4


def test_a_backward_that_stays_eager(gpu):
    def function(x):
        y = attention(x)
        y.register_hook(lambda gradient: gradient * float(ug.to_numpy(gradient.max())))
        return y * 2

    with pytest.warns(ug.UnigraphWarning, match="backward"):
        assert as_eager(trained(function), replays=5).backward_replays == 0


def test_fine_tuning_bert(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=100, num_attention_heads=2, **sizes)

    def program(wrap):
        model = transformers.BertForSequenceClassification(config).to(device).train()
        fast, optimizer = wrap(model), torch.optim.AdamW(model.parameters())
        mask = (torch.arange(24) < torch.tensor([[24], [17]])).long().to(device)
        with torch.enable_grad():
            for _ in range(8):
                ids, labels = torch.randint(100, (2, 24)).to(device), torch.randint(2, (2,))
                loss = fast(input_ids=ids, attention_mask=mask, labels=labels.to(device)).loss
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                yield loss
        yield from model.parameters()

    assert as_eager(program, replays=6).backward_replays >= 5


def test_an_encoder_layer(gpu):
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, device=gpu)
    assert as_eager(trained(lambda x: layer(x[0])), replays=5).backward_replays == 4
