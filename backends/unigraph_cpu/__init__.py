"""Rehearsal: a graph's semantics on the host, for tests on machines with no GPU."""

from unigraph_cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
