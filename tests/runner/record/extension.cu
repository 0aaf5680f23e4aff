// An extension as people write them: it launches on the default stream unless given another.
#include <cuda_runtime.h>

__global__ void add_one(float* y) { y[threadIdx.x] += 1; }

extern "C" {
void launch(float* y, int count, cudaStream_t stream) { add_one<<<1, count, 0, stream>>>(y); }

void launch_with_config(float* y, int count, cudaStream_t stream) {
    cudaLaunchConfig_t config = {dim3(1), dim3(count), 0, stream};
    cudaLaunchKernelEx(&config, add_one, y);
}

void shift(float* y, int count, cudaStream_t) {
    cudaMemcpy(y, y + count / 2, count / 2 * sizeof(float), cudaMemcpyDeviceToDevice);
    launch(y, count, 0);
}

void clear(float* y, int count, cudaStream_t stream) {
    cudaMemsetAsync(y, 0, count / 2 * sizeof(float), stream);
}

void count_up(float* y, int count, cudaStream_t) {
    float first = 0, start = 0;
    if (cudaMemcpy(&start, y, sizeof start, cudaMemcpyDeviceToHost)) return;
    do launch(y, count, 0);
    while (!cudaMemcpy(&first, y, sizeof first, cudaMemcpyDeviceToHost) && first < start + 2.5f);
}
}
