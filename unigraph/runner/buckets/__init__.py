"""Pads a call up to its bucket, dispatches that, and cuts the results back."""

from unigraph.runner.bucket_sizes import Buckets

__all__ = ["Buckets"]
