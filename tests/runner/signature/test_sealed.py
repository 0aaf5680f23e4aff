"""A tokenizer's output, whose attribute lists an extension's objects that are new at each call."""

import copy
import random

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import as_eager

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

may_fall_back = pytest.mark.filterwarnings("ignore::unigraph.UnigraphWarning")


@pytest.fixture
def batches(device):
    vocabulary = {str(n or "[PAD]"): n for n in range(99)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[PAD]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]")

    def text(length):
        return " ".join(str(random.randrange(1, 99)) for _ in range(length))

    def batches(count=8, lengths=None):
        for length in lengths or [5] * count:
            batch = tokenizer([text(length), text(random.randint(1, 4))], padding=True)
            batch.data = {name: torch.tensor(each, device=device) for name, each in batch.items()}
            yield batch

    return batches


def embed(table, batch):
    return table(batch["input_ids"]) * batch.attention_mask[..., None]


def test_it_replays_from_the_second_call(device, batches, path):
    def program(wrap):
        table = nn.Embedding(99, 4, device=device)
        return map(wrap(lambda batch: embed(table, batch.to(device))), batches())

    stats = as_eager(program, replays=7)
    assert stats.captures == 1 and (stats.native_replays >= 5 or path == "python")


@pytest.mark.parametrize("options", [{"verify": True}, {"buckets": ug.Buckets([8], dim=1)}])
def test_options(device, batches, options):
    def program(wrap):
        return map(wrap(lambda batch: batch.input_ids * batch.attention_mask), batches())

    as_eager(program, replays=5, **options)


def test_it_is_explained(batches):
    assert not ug.explain(lambda batch: batch.input_ids * 2, next(batches())).blockers


def test_a_model_that_takes_its_items(device, batches):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}

    def program(wrap):
        config = transformers.BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)
        model = transformers.BertModel(config).to(device).eval()
        return map(wrap(lambda batch: model(**batch).last_hidden_state), batches())

    assert as_eager(program, replays=7).captures == 1


def test_each_call_gets_its_own_encodings_back(device, batches):
    def program(wrap):
        table = nn.Embedding(99, 4, device=device)

        @wrap
        def annotate(batch):
            batch["vectors"] = embed(table, batch)
            return batch, batch.encodings[1]

        for batch in batches():
            own = list(batch.encodings)
            result, second = annotate(batch)
            assert result is batch and second is own[1] and batch.encodings == own
            yield batch["vectors"], batch.word_ids(1)

    as_eager(program, replays=7)


def or_zero(batch):
    try:
        return sum(batch[1].attention_mask)
    except Exception:
        return 0


USES = {
    "method": lambda batch: batch.word_ids(1).count(None),
    "property": lambda batch: batch[1].ids[0],
    "tokens": lambda batch: int(batch.tokens(0)[0]),
    "length": lambda batch: len(batch.encodings[0]),
    "text": lambda batch: len(repr(batch.encodings[0])),
    "copy": lambda batch: copy.copy(batch[1]).ids[0],
    "namespace": lambda batch: vars(batch[1]).get("weight", 0),
    "default": lambda batch: getattr(batch[1], "weight", 0),
    "setting": lambda batch: setattr(batch[1], "weight", -1) or 1,
    "class": lambda batch: type(batch[1]) is tokenizers.Encoding,
    "caught": or_zero,
    "eager": ug.eager(lambda batch: batch[1].ids[0]),
}


@may_fall_back
@pytest.mark.parametrize("use", USES)
def test_a_function_that_looks_into_them_is_right(rand, batches, use):
    look = USES[use]

    def program(wrap):
        fast = wrap(lambda x, batch: x * look(batch))
        for at, batch in enumerate(batches(10)):
            if at > 4:
                batch[1].weight = at
            yield fast(rand(4), batch), vars(batch[1]).get("weight", 0)

    as_eager(program, replays=None)


@may_fall_back
def test_a_rare_branch_that_looks_into_them(rand, batches):
    def program(wrap):
        fast = wrap(lambda x, batch: x * batch[1].ids[0] if x.sum() < 0 else x * 2)
        for sign, batch in zip([1, 1, 1, -1] * 4, batches(16), strict=True):
            yield fast(sign * rand(4).abs(), batch)

    as_eager(program, replays=8)


@may_fall_back
@pytest.mark.parametrize("twin", ["state", "argument"])
def test_one_that_the_function_could_recognise(rand, batches, twin):
    def program(wrap):
        known = next(batches())[0]

        @wrap
        def fast(x, batch):
            first, second = batch.encodings
            return x * (1 + (first is known or first is second))

        for at, batch in enumerate(batches()):
            if at > 4:
                batch.encodings[0] = known if twin == "state" else batch.encodings[1]
            yield fast(rand(4), batch)

    as_eager(program, replays=None)


@may_fall_back
@pytest.mark.paths("native")
@pytest.mark.parametrize("use", [None, "method", "class", "caught"])
def test_changing_lengths_are_listed_unless_it_looks_into_them(device, batches, use):
    look = USES.get(use, lambda _: 1)

    def program(wrap):
        layers = nn.Sequential(nn.Embedding(99, 4), *(nn.Linear(4, 4) for _ in range(40))).to(
            device
        )
        wrapped.append(fast := wrap(lambda batch: (embed(layers, batch) * look(batch), batch)))
        for batch in batches(lengths=[*range(5, 20)] * 3):
            result, returned = fast(batch)
            assert returned is batch and type(batch[0]) is tokenizers.Encoding
            yield result

    wrapped = []
    as_eager(program, replays=None if use else 20)
    assert bool(wrapped[-1]._unigraph_dispatcher.router.routines()) == (use is None)
