"""PyTorch's errors in a capture. They have no classes, so their wording is all there is."""

from __future__ import annotations

import re

_ALWAYS = {
    r"construct a new CUDAGeneratorImpl": (
        "it makes a random generator",
        "Make the generator outside it",
        False,
    ),
    r"(np.ndarray \(got |sequence \(got |not a storage ')HostArrayTracer": (
        "it takes a NumPy argument in a way that cannot be followed",
        "Use torch.as_tensor",
        False,
    ),
    r"set_current_seed|given a new seed": (
        "it seeds PyTorch's random generator",
        "Seed the generator outside the function",
        False,
    ),
}
_WITH_GRADIENTS = {
    r"legacy stream|stale": (
        "a history from outside the function ties its backward to the default stream",
        "Drop or detach tensors computed from the parameters, such as a loss or a clone",
        True,
    ),
    r"don't yet support saved tensor hooks": (
        "it uses torch.func.grad, and its results need gradients in turn",
        "Detach the parameters that it is given, or call it under no_grad()",
        False,
    ),
    r"leaf Variable": (
        "it writes in place to an argument that needs gradients",
        "Write to a new array",
        False,
    ),
}


def classify(error: BaseException, has_gradients: bool) -> tuple[str, str, bool] | None:
    """The cause, the remedy, and whether a retry may succeed."""
    known = _ALWAYS | _WITH_GRADIENTS if has_gradients else _ALWAYS
    return next((known[text] for text in known if re.search(text, str(error), re.IGNORECASE)), None)
