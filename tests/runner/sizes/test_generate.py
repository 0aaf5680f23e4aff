"""`generate` through a wrapper, with the default cache, gives eager's logits and replays."""

import pytest
import torch

import unigraph as ug
from twins import as_eager

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.paths("native")

DECODER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
DECODER |= {"num_hidden_layers": 3, "num_key_value_heads": 2, "vocab_size": 99, "pad_token_id": 0}
BOTH = {"vocab_size": 99, "d_model": 32, "decoder_start_token_id": 1, "pad_token_id": 0}
BOTH |= {"encoder_layers": 1, "decoder_layers": 3, "bos_token_id": 1, "eos_token_id": 2}
BOTH |= {f"{e}coder_{n}": 4 for e in ("en", "de") for n in ("attention_heads", "ffn_dim")}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "sliding window": ("MistralForCausalLM", DECODER | {"sliding_window": 20}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 99, "n_embd": 32, "n_layer": 3, "n_head": 4}),
    "marian": ("MarianMTModel", BOTH),
}


def build(name, settings, device):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings)).to(device).eval()


def logits_of(model, *args, **options):
    outputs = {"return_dict_in_generate": True, "output_logits": True}
    out = model.generate(*args, min_new_tokens=22, max_new_tokens=22, **outputs, **options)
    return out.sequences, torch.stack(out.logits)


def generating(device, name, rows=1, **options):
    def program(wrap):
        model = wrap(build(*MODELS[name], device))
        for length in (5, 9, 7):
            ids = torch.randint(3, 99, (rows, length), device=device)
            mask = torch.ones_like(ids)
            mask[1:, :2] = 0
            yield logits_of(model, ids, attention_mask=mask, pad_token_id=0, **options)

    return program


@pytest.mark.parametrize("name", MODELS)
def test_models(device, name):
    as_eager(generating(device, name), replays=42)


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}])
def test_padded_batches(device, options):
    assert as_eager(generating(device, "llama", 3, **options), replays=50).captures == 1


def test_a_static_cache_is_not_captured_for_each_prompt(device):
    def program(wrap):
        model = wrap(build(*MODELS["llama"], device))
        static = {"cache_implementation": "static", "disable_compile": True}
        for length in range(3, 11):
            yield logits_of(model, torch.randint(3, 99, (1, length), device=device), **static)

    assert as_eager(program, replays=150).captures <= 4


def test_fused(device):
    assert as_eager(generating(device, "llama"), replays=50, optimize=True).fused


def test_a_pipeline_whose_model_is_wrapped(device):
    tokenizers = pytest.importorskip("tokenizers")
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(99)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="0")

    def program(wrap):
        model = wrap(build(*MODELS["llama"], device))
        pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=device)
        for word in "45":
            (answer,) = pipe(word, min_new_tokens=22, max_new_tokens=22, return_tensors=True)
            yield answer["generated_token_ids"]

    as_eager(program, replays=28)


def test_whisper(device):
    settings = BOTH | {"num_mel_bins": 8, "max_source_positions": 16, "begin_suppress_tokens": None}

    def program(wrap):
        model = wrap(build("WhisperForConditionalGeneration", settings, device))
        yield from (logits_of(model, torch.randn(1, 8, 32, device=device)) for _ in range(2))

    as_eager(program, replays=28)


def test_prompts_of_one_length_come_to_replay_too(device):
    plain = build(*MODELS["llama"], device)
    model, counts = ug.graphed(plain), []
    for _ in range(12):
        ids = torch.randint(3, 99, (1, 5), device=device)
        assert all(map(torch.equal, logits_of(model, ids), logits_of(plain, ids)))
        counts.append(model.stats().eager_calls)
    assert counts[-1] == counts[-3]
