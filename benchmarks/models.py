"""Models with random weights, each with a few inputs of batch 1."""

import torch
import torchvision
import transformers


def _tokens(length):
    return [[torch.randint(1000, (1, length), device="cuda")] for _ in range(2)]


def llama_config():
    return transformers.LlamaConfig(
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=49152,
    )


def llama():
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(llama_config()).bfloat16().eval()
    return lambda ids: model(ids, use_cache=False).logits, _tokens(1)


def bert():
    with torch.device("cuda"):
        model = transformers.BertModel(transformers.BertConfig()).bfloat16().eval()
    return lambda ids: model(ids).last_hidden_state, _tokens(128)


def _vision(name, side, **options):
    with torch.device("cuda"):
        model = torchvision.models.get_model(name, **options).eval()
        return model, [[torch.randn(1, 3, side, side)] for _ in range(2)]


ALL = {
    "Llama 135M": llama,
    "BERT-base": bert,
    "ResNet-50": lambda: _vision("resnet50", 224),
    "Inception v3": lambda: _vision("inception_v3", 299, init_weights=False),
}
