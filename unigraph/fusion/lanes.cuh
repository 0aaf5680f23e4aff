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
