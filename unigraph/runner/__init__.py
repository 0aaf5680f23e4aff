"""`graphed`: N calls give the results and the effects of N eager calls."""

from unigraph.runner.buckets import Buckets
from unigraph.runner.report import Stats
from unigraph.runner.wrapper import Graphed, graphed

__all__ = ["Buckets", "Graphed", "Stats", "graphed"]
