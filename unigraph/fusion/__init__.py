"""Turns runs of elementwise operators into kernels that give the same bits."""
