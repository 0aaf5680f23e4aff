"""Rehearsal: a graph's semantics on the host, for tests on machines with no GPU."""

from unigraph_cpu.backend import CpuBackend
from unigraph_cpu.device import HostDevice

__all__ = ["CpuBackend", "HostDevice"]
