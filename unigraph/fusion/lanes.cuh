using uint8 = unsigned char;
using uint32 = unsigned;
using uint64 = unsigned long long;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using float32 = float;
using float64 = double;

// Any byte but 0 is true, since an array of bytes may be viewed as one of these.
struct boolean {
    uint8 byte;
    boolean() = default;
    __device__ explicit boolean(bool value) : byte(value) {}
    __device__ operator bool() const { return byte != 0; }
};

template <class Narrow, class Wide>
__device__ inline Wide rounded(Wide value) {
    return Wide(Narrow(value));
}

#define UNROLLED(name, count) _Pragma("unroll") for (index_t name = 0; name < count; name++)
#define EACH_LANE UNROLLED(lane, LANES)

// One value for each of a thread's elements.
template <class T, int LANES>
struct alignas(sizeof(T) * LANES < 16 ? sizeof(T) * LANES : 16) Lanes {
    T values[LANES];
    __device__ T& operator[](uint32 lane) { return values[lane]; }
};

template <int LANES, class T>
__device__ inline Lanes<T, LANES>& lanes_at(T* first) {
    return *reinterpret_cast<Lanes<T, LANES>*>(first);
}

template <int COUNT>
__device__ inline float folded(float (&sums)[COUNT]) {
    _Pragma("unroll") for (int half = COUNT / 2; half; half /= 2)
        UNROLLED(at, half) sums[at] += sums[at + half];
    return sums[0];
}

// What one of the threads that SumOrder describes adds up.
template <int COLUMNS, int THREADS, int VECTOR>
__device__ inline float partial_sum(Lanes<float, 4>* row, uint32 thread) {
    float sums[4] = {0, 0, 0, 0};
    UNROLLED(turn, (COLUMNS / VECTOR + THREADS - 1) / THREADS) {
        const uint32 at = turn * THREADS + thread;
        if (at >= COLUMNS / VECTOR) continue;
        if constexpr (VECTOR == 1) {
            sums[turn % 4] += ((float*)row)[at];
        } else {
            Lanes<float, 4> vector = row[at];
            UNROLLED(lane, 4) sums[lane] += vector[lane];
        }
    }
    return sums[0] + sums[1] + sums[2] + sums[3];
}

// The first warp plays all of those threads, and each lane of the block gets the sum.
template <int COLUMNS, int WIDTH, int HEIGHT, int VECTOR, int LANES>
__device__ inline Lanes<float, LANES> row_sum(Lanes<float, LANES> own, Lanes<float, 4>* row) {
    constexpr int IN_WARP = WIDTH < 32 ? WIDTH : 32;
    __shared__ float total;
    if (threadIdx.x < COLUMNS / LANES) lanes_at<LANES>((float*)row + threadIdx.x * LANES) = own;
    __syncthreads();
    if (threadIdx.x < 32) {
        float down[HEIGHT], across[WIDTH / IN_WARP];
        UNROLLED(y, HEIGHT) {
            UNROLLED(x, WIDTH / IN_WARP) across[x] = partial_sum<COLUMNS, WIDTH * HEIGHT, VECTOR>(
                row, y * WIDTH + x * IN_WARP + threadIdx.x);
            down[y] = folded(across);
            _Pragma("unroll") for (int half = IN_WARP / 2; half; half /= 2)
                down[y] += __shfl_down_sync(~0u, down[y], half);
        }
        if (threadIdx.x == 0) total = folded(down);
    }
    __syncthreads();
    EACH_LANE own[lane] = total;
    return own;
}
