/* Many small copies in one kernel launch. */
#include "native.h"

enum {
    THREADS = 256,
    BYTES_PER_BLOCK = THREADS * 16,
    MOST_IN_BATCH = 128,
    /* From here on the driver's own copy, which runs at memory speed, repays its launch. */
    LARGE = 2 << 20,
};

static int launch_batch(const Driver *driver, Transfer *batch, size_t count, void *stream) {
    /* A launch costs more as its parameters grow, so take the smallest kernel with room. */
    int kernel = 0;
    while (driver->capacities[kernel] < count) kernel++;
    uint64_t longest = 0;
    for (size_t at = 0; at < count; at++)
        if (batch[at].nbytes > longest) longest = batch[at].nbytes;
    unsigned blocks = (unsigned)((longest + BYTES_PER_BLOCK - 1) / BYTES_PER_BLOCK);
    unsigned most_blocks = (unsigned)(2048 / count);
    void *parameters[] = {batch};
    return driver->launch_kernel(driver->kernels[kernel], blocks < most_blocks ? blocks : most_blocks,
                                 (unsigned)count, 1, THREADS, 1, 1, 0, stream, parameters, NULL);
}

int transfer_all(const Driver *driver, const Transfer *transfers, size_t count, void *stream) {
    Transfer batch[MOST_IN_BATCH];
    size_t waiting = 0;
    int status = 0;
    for (const Transfer *each = transfers; !status && each < transfers + count; each++) {
        if (!each->nbytes) continue;
        if (!driver->copy)
            memcpy((void *)(uintptr_t)each->to, (void *)(uintptr_t)each->from, each->nbytes);
        else if (each->nbytes >= LARGE)
            status = driver->copy(each->to, each->from, each->nbytes, stream);
        else
            batch[waiting++] = *each;
        if (waiting == MOST_IN_BATCH) status = launch_batch(driver, batch, waiting, stream), waiting = 0;
    }
    return status || !waiting ? status : launch_batch(driver, batch, waiting, stream);
}
