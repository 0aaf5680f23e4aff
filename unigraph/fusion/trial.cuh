// Fills and compares the arrays of a rule's trial on the device, so that they never cross the bus.

using uint64 = unsigned long long;

#define EACH(i, count) \
    for (uint64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)

extern "C" __global__ void unigraph_count_up(unsigned* out, uint64 count, unsigned first) {
    EACH(i, count) out[i] = first + unsigned(i);
}

// Repeats a pattern of `period` bytes.
extern "C" __global__ void unigraph_tile(char* out, uint64 count, char* pattern, uint64 period) {
    EACH(i, count) out[i] = pattern[i % period];
}

template <class Bits>
__device__ void compare(uint64* found, Bits* a, Bits* b, uint64 count, Bits top, uint64 first) {
    const Bits magnitude = Bits(~Bits(0)) >> 1;
    EACH(i, count) {
        const Bits x = a[i], y = b[i];
        if (x != y && ((x & magnitude) <= top || (y & magnitude) <= top)) {
            if (first + i < *found) atomicMin(found, first + i);
            return;
        }
    }
}

// Lowers `found` to `first` plus the first index at which the arrays differ. A magnitude above
// `top` is a NaN, and any NaN equals any other.
extern "C" __global__ void unigraph_compare(
        uint64* found, void* a, void* b, uint64 count, int size, uint64 top, uint64 first) {
#define COMPARE(Bits) \
    if (size == sizeof(Bits)) compare(found, (Bits*)a, (Bits*)b, count, (Bits)top, first);
    COMPARE(unsigned char) COMPARE(unsigned short) COMPARE(unsigned) COMPARE(uint64)
}
