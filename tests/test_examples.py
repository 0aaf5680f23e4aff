import re

import pytest

from processes import EXAMPLES, output
from unigraph.testing import BackendTests


def replays_in(text):
    return int(re.search(r"(\d+) replays", text)[1])


class TestSolver(BackendTests):
    def test_all_backends_give_the_same_bits(self, backend, tmp_path):
        solver, dot = EXAMPLES / "solver.py", tmp_path / "solver.dot"
        result = output(solver, "--dot", dot, UNIGRAPH_BACKEND=backend.name)
        assert result == output(solver, UNIGRAPH_BACKEND="cpu")
        assert replays_in(result) == 3
        assert 100 < int(re.search(r"(\d+) rounds in one launch", result)[1]) < 1000
        assert "while" in dot.read_text()


def test_bert_with_buckets(torch_device):
    pytest.importorskip("transformers")
    flags = ["--rehearse"] * (torch_device.type == "cpu")
    assert replays_in(output(EXAMPLES / "bert_buckets.py", *flags)) == 24


def test_llama_decoding(choose):
    choose("torch")
    pytest.importorskip("transformers")
    assert replays_in(output(EXAMPLES / "decode.py", "--tokens", 16)) >= 27
    assert replays_in(output(EXAMPLES / "decode.py", "--tokens", 16, "--one-launch")) == 2


def test_distilgpt2_gives_eagers_tokens(choose):
    choose("cpu")
    pytest.importorskip("transformers")
    result = output(EXAMPLES / "decode.py", "distilbert/distilgpt2", "--rehearse", "--tokens", 16)
    assert result.startswith("The GPU waited while")
    assert replays_in(result) >= 27


def test_distilgpt2_stops_at_the_end_token_in_one_launch(choose):
    choose("cpu")
    pytest.importorskip("transformers")
    flags = "--rehearse", "--one-launch", "--end", 13  # a full stop
    result = output(EXAMPLES / "decode.py", "distilbert/distilgpt2", *flags)
    sentence = result.splitlines()[0]
    assert sentence.startswith("The GPU waited while") and sentence.index(".") == len(sentence) - 1
    assert replays_in(result) == 2


def test_a_cupy_simulation_with_a_learned_term(choose):
    choose("cupy")
    pytest.importorskip("torch")
    assert replays_in(output(EXAMPLES / "learned_term.py")) >= 398


def test_a_chat_has_eagers_logits(choose):
    choose("cpu")
    pytest.importorskip("transformers")
    messages = "Describe a GPU at length.", "Describe a cat at length."
    result = output(EXAMPLES / "chat.py", *messages, "--rehearse", "--tokens", 16)
    assert result.count("; the same logits]") == 2 and replays_in(result) >= 20
