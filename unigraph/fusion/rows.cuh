// Reductions over the row that a block holds. Their order decides their bits.

template <int COLUMNS, int LANES>
__device__ inline void share(Lanes<float, LANES> own, Lanes<float, 4>* row) {
    if (threadIdx.x < COLUMNS / LANES) lanes_at<LANES>((float*)row + threadIdx.x * LANES) = own;
    __syncthreads();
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
    share<COLUMNS>(own, row);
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

struct Moments {
    float mean, variance;
};

// Welford's running state: `squares` sums the squared distances from the mean.
template <bool INTERPOLATES>
struct Tally {
    float count, mean, squares;

    __device__ void add(float value) {
        const float step = value - mean;
        count += 1;
        mean = fma(step, 1 / count, mean);
        squares = fma(step, value - mean, squares);
    }

    __device__ void merge(Tally other) {
        const float total = count + other.count, step = mean - other.mean;
        if (total == 0) return;
        const float own_share = count * (1 / total), other_share = other.count * (1 / total);
        if (!INTERPOLATES) mean = fma(other_share, other.mean, own_share * mean);
        else if (other.count != 0) mean = fma(step, own_share, other.mean);
        squares = fma(step * step * other.count, own_share, other.squares + squares);
        count = total;
    }
};

// Four warps' threads take turns at the row, four elements at a time. Their tallies are folded in
// half, first within each warp and then across them. A smaller block plays them in turn.
template <int COLUMNS, bool INTERPOLATES, int LANES>
__device__ inline Lanes<Moments, LANES> row_moments(Lanes<float, LANES> own, Lanes<float, 4>* row) {
    using Tally = ::Tally<INTERPOLATES>;
    __shared__ Tally warps[4];
    share<COLUMNS>(own, row);
    for (uint32 thread = threadIdx.x; thread < 128; thread += blockDim.x) {
        Tally tally = {0, 0, 0};
        UNROLLED(turn, (COLUMNS + 511) / 512) {
            if (turn * 128 + thread >= COLUMNS / 4) break;
            Lanes<float, 4> vector = row[turn * 128 + thread];
            UNROLLED(lane, 4) tally.add(vector[lane]);
        }
        _Pragma("unroll") for (int half = 16; half; half /= 2) {
            tally.merge({__shfl_down_sync(~0u, tally.count, half),
                         __shfl_down_sync(~0u, tally.mean, half),
                         __shfl_down_sync(~0u, tally.squares, half)});
        }
        if (thread % 32 == 0) warps[thread / 32] = tally;
    }
    __syncthreads();
    Tally even = warps[0], odd = warps[1];
    even.merge(warps[2]), odd.merge(warps[3]), even.merge(odd);
    Lanes<Moments, LANES> moments;
    EACH_LANE moments[lane] = {even.mean, even.squares / COLUMNS};
    return moments;
}
