"""What a framework's own code prints, logs or warns in a call comes as often as in eager."""

import functools
import io
import logging
import sys
import warnings

import pytest
import torch
from torch import nn

import unigraph as ug
from twins import as_eager, batches

pytestmark = pytest.mark.paths("native")


def frameworks(source, **names):
    """Return a function that counts as PyTorch's own."""
    return eval(source, {"__name__": "torch.nn.made_up", "sys": sys, "warnings": warnings, **names})


@pytest.mark.parametrize("source", ["print('a')", "sys.stdout.write('a')"])
def test_a_print(rand, capsys, source):
    def program(wrap):
        say = frameworks(f"lambda: {source}")
        yield from map(wrap(lambda x: (say(), x.sin())[1]), batches(rand))
        yield capsys.readouterr().out

    as_eager(program, replays=5)


def test_an_operator_that_prints(rand, capfd):
    def program(wrap):
        yield from map(wrap(lambda x: torch._print("a") or x.sin()), batches(rand))
        yield capfd.readouterr().out

    with pytest.warns(ug.UnigraphWarning, match="print"):
        as_eager(program, replays=0)


@pytest.mark.parametrize("hook", [print, functools.partial(print, "a")], ids=["print", "partial"])
def test_print_as_a_hook(rand, capsys, hook):
    def program(wrap):
        model = nn.Identity()
        fast, handle = wrap(lambda x: model(input=x) + 1), model.register_forward_pre_hook(hook)
        yield from map(fast, batches(rand))
        handle.remove()
        yield from map(fast, batches(rand))
        yield capsys.readouterr().out

    assert "print" in str(as_eager(program, replays=6, fallback="silent").reasons)


def test_a_logger_that_is_off_on_and_off_again(rand):
    def program(wrap):
        log = logging.getLogger("test_framework_output")
        log.handlers, log.propagate = [logging.StreamHandler(out := io.StringIO())], False
        say = frameworks("lambda: log.debug('a')", log=log)
        fast = wrap(lambda x: say() or x.sin())
        for level in (logging.INFO, logging.DEBUG, logging.INFO):
            log.setLevel(level)
            yield from map(fast, batches(rand))
            yield out.getvalue()

    as_eager(program, replays=15, fallback="silent")


WARNERS = {
    "in Python": nn.Softmax(),
    "in an operator": lambda x: x[:1].std(),
}


@pytest.mark.parametrize(("action", "replays"), [("always", 0), ("default", 7), ("ignore", 7)])
@pytest.mark.parametrize("warner", WARNERS.values(), ids=WARNERS)
def test_a_warning(rand, warner, action, replays):
    def program(wrap):
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter(action)
            yield from map(wrap(lambda x: warner(x) + 1), batches(rand))
            yield len(shown) if action == "always" else bool(shown)

    as_eager(program, replays=replays, fallback="silent")


def test_a_filter_that_changes(rand):
    def program(wrap):
        fast = wrap(nn.Softmax())
        with warnings.catch_warnings(record=True) as shown:
            for action in ("ignore", "always"):
                warnings.simplefilter(action)
                yield from map(fast, batches(rand))
                yield len(shown)

    as_eager(program, replays=7, fallback="silent")
