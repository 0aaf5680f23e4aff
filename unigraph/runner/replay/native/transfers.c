/* Many small copies in one kernel launch. */
#include "native.h"

enum {
    THREADS = 256,
    BYTES_PER_BLOCK = THREADS * 16,
    MOST_BLOCKS = 2048,
};

/* CUDA_KERNEL_NODE_PARAMS */
typedef struct {
    void *function;
    unsigned grid[3], block[3], shared_bytes;
    void **parameters, **extra, *kernel, *context;
} Launch;

static Launch launch_for(const Driver *driver, const Transfer *batch, size_t count) {
    /* A launch costs more as its parameters grow, so take the smallest kernel with room. */
    int kernel = 0;
    while (driver->capacities[kernel] < count) kernel++;
    uint64_t longest = 1;
    for (size_t at = 0; at < count; at++)
        if (batch[at].nbytes > longest) longest = batch[at].nbytes;
    uint64_t blocks = (longest + BYTES_PER_BLOCK - 1) / BYTES_PER_BLOCK;
    if (blocks > MOST_BLOCKS / count) blocks = MOST_BLOCKS / count;
    return (Launch){driver->kernels[kernel], {blocks, count, 1}, {THREADS, 1, 1}};
}

static int launch_batch(const Driver *driver, Transfer *batch, size_t count, void *stream) {
    Launch launch = launch_for(driver, batch, count);
    void *parameters[] = {batch};
    return driver->launch_kernel(launch.function, launch.grid[0], launch.grid[1], 1, THREADS, 1, 1,
                                 0, stream, parameters, NULL);
}

int patch(const Driver *driver, void *executable, CopyNode node, const Transfer *transfers,
          size_t count) {
    size_t nbytes = count * sizeof(Transfer);
    if (!count || !memcmp(node.current, transfers, nbytes)) return 0;
    memcpy(node.current, transfers, nbytes);
    Launch launch = launch_for(driver, transfers, count);
    launch.parameters = (void *[]){node.current};
    int status = driver->patch_node(executable, (void *)(uintptr_t)node.node, &launch);
    if (status) memset(node.current, 0xff, nbytes);
    return status;
}

int transfer_all(const Driver *driver, const Transfer *transfers, size_t count, void *stream) {
    Transfer batch[most_in_batch(driver)];
    size_t waiting = 0;
    int status = 0;
    for (const Transfer *each = transfers; !status && each < transfers + count; each++) {
        if (!each->nbytes) continue;
        if (!driver->copy)
            memcpy((void *)(uintptr_t)each->to, (void *)(uintptr_t)each->from, each->nbytes);
        else if (each->nbytes >= driver->large_copy)
            status = driver->copy(each->to, each->from, each->nbytes, stream);
        else
            batch[waiting++] = *each;
        if (waiting == most_in_batch(driver))
            status = launch_batch(driver, batch, waiting, stream), waiting = 0;
    }
    return status || !waiting ? status : launch_batch(driver, batch, waiting, stream);
}
