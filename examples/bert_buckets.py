"""BERT over sequences of mixed lengths, from four graphs. With no GPU, add --rehearse."""

import random
import sys

import torch
import transformers

import unigraph as ug


@torch.no_grad()
def main(rehearse):
    device = "cpu" if rehearse else "cuda"
    ug.set_backend("cpu" if rehearse else "torch")
    config = transformers.BertConfig(num_hidden_layers=2 if rehearse else 12)
    model = transformers.BertModel(config).to(device).eval()

    def encode(ids, mask):
        return model(ids, attention_mask=mask[:, None, None]).last_hidden_state

    def sample(length):
        ids = torch.randint(1000, (2, length), device=device)
        return ids, torch.ones_like(ids, dtype=torch.bool)

    # The mask is padded with False, so no token attends to the padding.
    fast = ug.graphed(encode, buckets=ug.Buckets([16, 32, 64, 128], dim=1), fallback="raise")
    fast.capture_buckets(*sample(16))
    fast.freeze()
    for length in random.Random(0).choices(range(1, 129), k=20):
        batch = sample(length)
        torch.testing.assert_close(fast(*batch), encode(*batch), rtol=1e-4, atol=1e-4)
    stats = fast.stats()
    print(f"equal to eager; {stats.replays} replays from {stats.graphs} graphs")


if __name__ == "__main__":
    main(rehearse="--rehearse" in sys.argv)
