"""What is in a graph, whoever made it, and why a function cannot have one."""

from unigraph.diagnosis.explanation import Explanation, Finding
from unigraph.diagnosis.inquiry import explain
from unigraph.diagnosis.sources import describe

__all__ = ["Explanation", "Finding", "describe", "explain"]
