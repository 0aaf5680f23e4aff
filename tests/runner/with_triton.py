import triton
import triton.language as tl


@triton.jit
def add_one(pointer, size: tl.constexpr):
    at = pointer + tl.arange(0, size)
    tl.store(at, tl.load(at) + 1)
