"""Compares `graphed` with eager, bit for bit, on PyTorch's own samples of its operators.

Each differentiable operator runs in four forms: for inference; as a step, with its backward
inside; with that backward differentiated again; and as a module, whose backward runs outside.
It prints each difference and then a summary as JSON, and exits with 1 if there was any.

It has a process to itself, since importing PyTorch's samples changes global settings.
"""

import argparse
import collections
import json
import sys
import warnings

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

import unigraph as ug

CALLS = 4  # a module's backward is captured at its third
NOISE_RUNS = 50


def differentiable(value):
    return [e for e in pytree.tree_leaves(value) if torch.is_tensor(e) and e.requires_grad]


def gradients(outputs, inputs, **options):
    outputs = differentiable(outputs)
    seeds = [torch.ones_like(each).cumsum(-1).sin() for each in outputs]
    return outputs and torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, **options)


def detached(value):
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, value)


def inference(function, wrap, needs):
    return wrap(function)


def step(function, wrap, needs, order=1):
    def call(*tensors):
        tensors = [
            each.detach().requires_grad_(so) for each, so in zip(tensors, needs, strict=True)
        ]
        results = [function(*tensors)]
        for left in reversed(range(order)):
            results.append(gradients(results[-1], differentiable(tensors), create_graph=left > 0))
        return detached(results)

    return wrap(call)


def twice(function, wrap, needs):
    return step(function, wrap, needs, order=2)


def module(function, wrap, needs):
    forward = wrap(function)

    def call(*tensors):
        tensors = [
            each.detach().requires_grad_(so) for each, so in zip(tensors, needs, strict=True)
        ]
        result = forward(*tensors)
        return detached([result, gradients(result, differentiable(tensors))])

    return call


FORMS = {each.__name__: each for each in (inference, step, twice, module)}


def bits(value):
    if not torch.is_tensor(value):
        return repr(value)
    dense = value.to_dense().resolve_conj().resolve_neg()
    if dense.is_floating_point() or dense.is_complex():
        dense = torch.where(dense.isnan(), torch.nan, dense)  # any NaN equals any other
    data = dense.cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return value.dtype, value.shape, data.view(torch.uint8).numpy().tobytes() if len(data) else b""


def run(form, operator, sample, wrap):
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [each for each in leaves if torch.is_tensor(each)]
    constants = [... if torch.is_tensor(each) else each for each in leaves]
    places = [at for at, each in enumerate(leaves) if torch.is_tensor(each)]

    def function(*tensors):
        filled = list(leaves if not places else constants)
        for at, tensor in zip(places, tensors, strict=True):
            filled[at] = tensor
        first, args, kwargs = pytree.tree_unflatten(filled, structure)
        return operator(first, *args, **kwargs)

    call = form(function, wrap, [each.requires_grad for each in tensors])
    leaves = constants
    torch.manual_seed(0)
    results = (call(*(each.detach().clone() for each in tensors)) for _ in range(CALLS))
    return [list(map(bits, pytree.tree_leaves(each))) for each in results]


def outcome(form, operator, sample):
    """One of: replayed, eager, unsupported, noisy; or how graphed differs."""
    wrapped = []

    def wrap(function):
        wrapped.append(ug.graphed(function, fallback="silent"))
        return wrapped[0]

    def eagerly():
        return run(form, operator, sample, lambda function: function)

    try:
        expected = eagerly()
    except Exception:
        return "unsupported"
    try:
        found = run(form, operator, sample, wrap)
    except Exception as error:
        return f"raises {type(error).__name__}: {str(error)[:200]}"
    if found == expected:
        return "replayed" if wrapped[0].stats().replays else "eager"
    if any(eagerly() != expected for _ in range(NOISE_RUNS)):
        return "noisy"
    # Autograd orders nodes by numbers that each thread counts for itself. So eager's own sums in a
    # second derivative depend on which thread has made more nodes in the process so far.
    with torch.autograd.set_multithreading_enabled(False):
        if form is twice and found == eagerly():
            return "noisy"
    return f"differs at calls {[at for at in range(CALLS) if found[at] != expected[at]]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators, as PyTorch's samples name them")
    parser.add_argument("--backend", default="torch", choices=["torch", "cpu"])
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--autocast", action="store_true", help="to bfloat16")
    parser.add_argument("--forms", nargs="+", default=list(FORMS), choices=FORMS)
    parser.add_argument("--samples", type=int, default=3, help="for each operator, evenly spread")
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ug.set_backend(options.backend)
    # The samples of random operators seed each call, which would keep it out of a graph.
    database.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)
    device, counts = "cuda" if options.backend == "torch" else "cpu", collections.Counter()
    chosen = [e for e in database.op_db if e.name in options.names or not options.names]
    index, count = options.shard
    for info in [each for each in chosen if each.supports_autograd][index::count]:
        operator = torch.autocast(device, torch.bfloat16)(info.op) if options.autocast else info.op
        dtypes = (getattr(torch, each) for each in options.dtypes)
        for dtype in filter(info.supported_backward_dtypes(device).__contains__, dtypes):
            samples = list(info.sample_inputs(device, dtype, requires_grad=True))
            for at in range(len(samples))[:: -max(len(samples) // options.samples, 1)]:
                for form in options.forms:
                    found = outcome(FORMS[form], operator, samples[at])
                    if found not in ("replayed", "eager", "unsupported", "noisy"):
                        print(info.full_name, dtype, f"sample {at}", form, found, flush=True)
                        found = "wrong"
                    counts[found] += 1
    print(json.dumps(counts))
    sys.exit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
