"""Runs a program twice, eagerly and graphed, and compares everything that it yields."""

import copy
import random

import numpy as np
import torch

import unigraph as ug


def as_eager(program, *, replays=1, **options):
    """`program(wrap)` is a generator. Gives the stats of the first function that it wrapped."""
    wrapped = []

    def wrap(function):
        wrapped.append(ug.graphed(function, **options))
        return wrapped[-1]

    def run(wrapper):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return [copy.deepcopy(each) for each in program(wrapper)]

    expected, actual = run(lambda function: function), run(wrap)
    assert len(actual) == len(expected) > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    stats = wrapped[0].stats()
    if replays is not None:
        assert stats.replays >= replays if replays else stats.replays == 0, stats
    return stats
