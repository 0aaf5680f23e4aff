"""A chat with a small pretrained model, whose answers are timed beside eager's.

python examples/chat.py                               asks for your messages
python examples/chat.py "Name a planet." "Why?"       takes them as arguments
With no GPU, add --rehearse. That checks the logits, and is slower than eager.
"""

import argparse
import sys
import time

import torch
import transformers

import unigraph as ug


def answer(model, inputs, tokens):
    """Return the new tokens, their logits, and how many came in a second."""
    outputs = {"return_dict_in_generate": True, "output_logits": True}
    start = time.perf_counter()
    out = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **outputs)
    new = out.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return new, torch.stack(out.logits), len(new) / (time.perf_counter() - start)


def typed():
    print("Type a message, or Ctrl-D to end.")
    yield from filter(None, map(str.strip, sys.stdin))


def main():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("messages", nargs="*")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128, help="at most, in an answer")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if arguments.rehearse:
        ug.set_backend("cpu")
    elif not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. Add --rehearse to run on the host.")
    device, dtype = ("cpu", torch.float32) if arguments.rehearse else ("cuda", torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    fast, history = ug.graphed(model.to(device)), []
    for message in arguments.messages or typed():
        history.append({"role": "user", "content": message})
        inputs = tokenizer.apply_chat_template(
            history, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        ).to(device)
        # Attention plans for each new length, which is slow, so the first answer is not timed.
        answer(model, inputs, arguments.tokens)
        _, expected, eager_rate = answer(model, inputs, arguments.tokens)
        new, logits, rate = answer(fast, inputs, arguments.tokens)
        text = tokenizer.decode(new, skip_special_tokens=True)
        history.append({"role": "assistant", "content": text})
        bits = "the same" if torch.equal(logits, expected) else "other"
        print(f"{text}\n[{rate:.0f} tokens a second, eager {eager_rate:.0f}; {bits} logits]")
    print(fast.stats().replays, "replays")


if __name__ == "__main__":
    main()
