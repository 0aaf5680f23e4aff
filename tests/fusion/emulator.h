// Enough of CUDA for g++ to run a fused kernel. It takes the place of intrinsics.cuh.
#include <algorithm>
#include <barrier>
#include <bit>
#include <cmath>
#include <memory>
#include <thread>
#include <vector>

using std::abs, std::fma, std::max, std::min;

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

struct float16 {
    _Float16 value;
    float16() = default;
    explicit float16(float wide) : value(wide) {}
    explicit operator float() const { return value; }
};

struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
    explicit bfloat16(float wide) {
        unsigned word = std::bit_cast<unsigned>(wide);
        bits = wide != wide ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
    }
    explicit operator float() const { return std::bit_cast<float>(unsigned(bits) << 16); }
};

static thread_local struct { unsigned x; } blockIdx, threadIdx;
static struct { unsigned x; } blockDim;
static std::unique_ptr<std::barrier<>> block, warps[4];

template <int, class T> static T opaque(T value) { return value; }
static float rsqrt(float value) { return 1 / std::sqrt(value); }
static void wait_for_inputs() {}
static void __syncthreads() { block->arrive_and_wait(); }

static float __shfl_down_sync(unsigned, float value, int distance) {
    static float values[128];
    values[threadIdx.x] = value;
    warps[threadIdx.x / 32]->arrive_and_wait();
    if (threadIdx.x % 32 + distance < 32) value = values[threadIdx.x + distance];
    warps[threadIdx.x / 32]->arrive_and_wait();
    return value;
}

// From the last thread to the first, so that one which reads what another stores goes wrong.
template <class Kernel>
static void launch(unsigned blocks, unsigned threads, bool are_in_step, Kernel kernel) {
    block = std::make_unique<std::barrier<>>(threads);
    for (auto& warp : warps) warp = std::make_unique<std::barrier<>>(32);
    blockDim.x = threads;
    for (unsigned b = blocks; b--;) {
        std::vector<std::jthread> running;
        for (unsigned t = threads; t--;) {
            auto run = [=] { blockIdx.x = b, threadIdx.x = t, kernel(); };
            are_in_step ? (void)running.emplace_back(run) : run();
        }
    }
}
