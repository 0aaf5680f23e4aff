"""A graph as data, and the formats that it is written in."""

from unigraph.inspection.dot import to_dot
from unigraph.inspection.files import write_whole

__all__ = ["to_dot", "write_whole"]
