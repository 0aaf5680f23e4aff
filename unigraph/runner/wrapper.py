"""The name under which graphed modules are pickled."""

from unigraph.runner.api import _wrap

__all__ = ["_wrap"]
