"""Runs a program as it earns a remedy, and again as it follows it."""

import pytest

import unigraph as ug
from twins import as_eager


def remedy(text, before=None, after=None, replays=2):
    """Makes a test of `program(wrap, rand, follows)`. `before` and `after` are the options."""

    def decorate(program):
        @pytest.mark.paths("native")
        def test(rand):
            with pytest.warns(ug.UnigraphWarning) as caught:
                as_eager(lambda wrap: program(wrap, rand, False), replays=None, **(before or {}))
            assert text in " ".join(str(each.message) for each in caught)
            options = (before or {}) | (after or {})
            stats = as_eager(lambda wrap: program(wrap, rand, True), replays=replays, **options)
            harmless = ("recapture", "it is the first call with its sizes")
            assert all(reason.startswith(harmless) for reason in stats.reasons)

        return test

    return decorate


def calls(function, rand, count=6):
    return [function(rand(4)) for _ in range(count)]
