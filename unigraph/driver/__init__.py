"""The device protocol, and its implementation for GPUs: the only caller of cuda-python."""
