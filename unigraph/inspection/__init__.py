"""A graph as data, and the formats that it is written in."""

from unigraph.inspection.description import Description, NodeInfo, Profile

__all__ = ["Description", "NodeInfo", "Profile"]
