// NVIDIA's headers take longer to compile than a fused kernel does, so these stand in for them.

struct float16 {
    unsigned short bits;
    float16() = default;
    __device__ explicit float16(float value) {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    }
    __device__ explicit operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
    __device__ explicit bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else  // older cards lack that instruction, so this rounds to the nearest, and ties to even
        const unsigned word = __float_as_uint(value);
        bits = value != value ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
#endif
    }
    __device__ explicit operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// The same value, of which the compiler knows nothing: not even that it equals another operand.
template <int OPERAND, class T>
__device__ inline T opaque(T value) { return value; }

#define OPAQUE(T, constraint)                               \
    template <int OPERAND>                                  \
    __device__ inline T opaque(T value) {                   \
        asm("// %1" : constraint(value) : "n"(OPERAND));    \
        return value;                                       \
    }
OPAQUE(float, "+f")
OPAQUE(double, "+d")
OPAQUE(int, "+r")
OPAQUE(long long, "+l")

// No pointer is const or restricted, since a read-only load could be moved ahead of this.
__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
