/* The native half of `graphed`. It links to no framework and no CUDA library.
 *
 * Its objects are built from nested tuples that the Python modules beside this file make, and it
 * trusts their form. Each object holds its whole description, and borrows from that. A check that
 * fails or raises is only a miss: the call then takes the Python path, which decides for real. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#define AT(tuple, index) PyTuple_GET_ITEM(tuple, index)
#define SIZE(tuple) PyTuple_GET_SIZE(tuple)

/* checks.c */

extern PyObject *python_same; /* unigraph.values.same */
bool same_slowly(PyObject *one, PyObject *other);

static inline bool same(PyObject *one, PyObject *other) {
    return one == other || same_slowly(one, other);
}

/* Whether a (callable, expected) gives what is expected. `subject` is its argument, or NULL. */
bool probe_holds(PyObject *probe, PyObject *subject);
bool probes_hold(PyObject *probes, PyObject *subject);

/* Whether an array fits its description in all but the address, which is left in `address`. */
bool array_fits(PyObject *description, PyObject *array, uint64_t *address);
bool array_is_in_place(PyObject *description, PyObject *array);
bool has_attributes(PyObject *array);
PyObject *describe_tensor(PyObject *module, PyObject *args);
PyObject *are_alike(PyObject *module, PyObject *args);

/* guards.c */

extern PyTypeObject GuardsType;
bool guards_hold(PyObject *guards);

/* launcher.c */

extern PyTypeObject LauncherType;
enum { MOST_CONTAINERS = 256 }; /* in one call's arguments; Python reads it from the module */

/* 1 with the result, 0 for a miss that did nothing, or -1 with an exception. */
int launcher_try(PyObject *launcher, PyObject *args, PyObject *kwargs, PyObject **result);
void launcher_stamp(PyObject *launcher, long long replays);

/* transfers.c */

typedef struct {
    uint64_t to, from, nbytes;
} Transfer;

enum { KERNEL_COUNT = 3 };

/* Laid out by `table` in unigraph/driver/entry_points.py. The pointers are NULL on the host. */
typedef struct {
    int (*launch_kernel)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                         unsigned, void *, void **, void **);
    int (*copy)(uint64_t, uint64_t, size_t, void *);
    int (*launch_graph)(void *, void *);
    int (*current_context)(void **);
    int (*is_capturing)(void *, int *);
    int (*patch_node)(void *, void *, const void *);
    void *context;
    void *kernels[KERNEL_COUNT];
    uint64_t capacities[KERNEL_COUNT];
    uint64_t large_copy;
} Driver;

static inline size_t most_in_batch(const Driver *driver) {
    return driver->capacities[KERNEL_COUNT - 1];
}

/* A copy kernel inside a graph, and the transfers that it was last given. */
typedef struct {
    unsigned long long node;
    Transfer *current;
} CopyNode;

/* Each gives the driver's status, and needs no GIL. */
int transfer_all(const Driver *driver, const Transfer *transfers, size_t count, void *stream);
int patch(const Driver *driver, void *executable, CopyNode node, const Transfer *transfers,
          size_t count);

/* pattern.c */

/* One call's scratch memory. */
typedef struct {
    PyObject **leaves;
    uint64_t *addresses;
    Transfer *transfers;
    Py_ssize_t count, container_count, tuple_count;
    PyObject **containers, **tuples; /* the mutable containers; the tuples that are not empty */
    PyObject *claim;       /* what `launch` gave, to be held until the result is made */
    PyObject *frame;       /* what `start` gave, or None */
} Leaves;

bool arguments_match(PyObject *pattern, PyObject *args, PyObject *kwargs, Leaves *leaves);
