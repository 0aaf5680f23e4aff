// The least that feeds fresh inputs to a graph: patch a gather node, and launch.
#include <cuda_runtime.h>

constexpr int MOST = 16;
struct Gather { const float* from[MOST]; float* to[MOST]; int length; };

__global__ void gather(Gather job) {
    for (int i = threadIdx.x; i < job.length; i += blockDim.x)
        job.to[blockIdx.x][i] = job.from[blockIdx.x][i];
}

static Gather job_for(int count, float** from, float** to, int length) {
    Gather job{{}, {}, length};
    for (int i = 0; i < count; ++i) job.from[i] = from[i], job.to[i] = to[i];
    return job;
}

extern "C" int record_gather(int count, float** from, float** to, int length, cudaStream_t stream) {
    gather<<<count, 256, 0, stream>>>(job_for(count, from, to, length));
    return cudaGetLastError();
}

// `from` holds two sets of inputs, which take turns.
extern "C" int replay(int calls, bool sync_each, cudaGraph_t graph, cudaGraphExec_t executable,
                      int count, float** from, float** to, int length) {
    cudaGraphNode_t root;
    size_t one = 1;
    int status = cudaGraphGetRootNodes(graph, &root, &one);
    for (int call = 0; call < calls && !status; ++call) {
        Gather job = job_for(count, from + call % 2 * count, to, length);
        void* arguments[] = {&job};
        cudaKernelNodeParams node{(void*)gather, dim3(count), dim3(256), 0, arguments, nullptr};
        status = cudaGraphExecKernelNodeSetParams(executable, root, &node) |
                 cudaGraphLaunch(executable, 0);
        if (sync_each) status |= cudaStreamSynchronize(0);
    }
    return status;
}
