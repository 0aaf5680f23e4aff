"""`graphed`: N calls give the results and the effects of N eager calls."""

from unigraph.runner.api import Graphed, graphed
from unigraph.runner.bucket_sizes import Buckets
from unigraph.runner.stats import Stats

__all__ = ["Buckets", "Graphed", "Stats", "graphed"]
