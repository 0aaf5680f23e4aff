/* One executable's whole call: match the arguments, check the guards, copy, launch, make the result. */
#include "native.h"

#include <structmember.h>

enum { ON_STACK = 64 };

typedef struct {
    uint64_t leaf, buffer, nbytes, alignment, may_be_written;
} Input;

typedef struct {
    uint64_t start, stop;
} Extent;

typedef struct {
    const Extent *extents;
    Py_ssize_t count;
} Ranges;

typedef struct {
    PyObject_HEAD
    PyObject *description;
    PyObject *pattern, *modes, *guards, *stream_getter, *fence, *acquire, *release;
    PyObject *start, *launch, *outputs, *borrowed, *finish, *fail;
    Py_ssize_t leaf_count, input_count;
    const Input *inputs;
    const Transfer *results;
    const Driver *driver;
    Ranges closed_to_readers, closed_to_writers;
    unsigned long long executable;
    unsigned long long last; /* if `launch` launches graphs that copy: the one that scatters */
    CopyNode gather, scatter; /* if either has a node, the graph does its own copying */
    long long last_used;
} Launcher;

static bool overlaps(Ranges ranges, uint64_t start, uint64_t stop) {
    Py_ssize_t low = 0, high = ranges.count;
    while (low < high) {
        Py_ssize_t middle = (low + high) / 2;
        if (ranges.extents[middle].stop <= start) low = middle + 1;
        else high = middle;
    }
    return low < ranges.count && ranges.extents[low].start < stop;
}

/* Lists the copies in. Arguments that share memory need another graph, so they are a miss. */
static bool list_inputs(const Launcher *self, Leaves *leaves) {
    Transfer *sorted = leaves->transfers;
    for (Py_ssize_t count = 0; count < self->input_count; count++) {
        const Input *input = &self->inputs[count];
        uint64_t start = leaves->addresses[input->leaf], stop = start + input->nbytes;
        Ranges closed = input->may_be_written ? self->closed_to_writers : self->closed_to_readers;
        bool is_misaligned = (start ^ input->buffer) & (input->alignment - 1);
        if (!start || is_misaligned || overlaps(closed, start, stop)) return false;
        Py_ssize_t at = count;
        for (; at && sorted[at - 1].from > start; at--) sorted[at] = sorted[at - 1];
        sorted[at] = (Transfer){input->buffer, start, input->nbytes};
    }
    for (Py_ssize_t at = 1; at < self->input_count; at++)
        if (sorted[at - 1].from + sorted[at - 1].nbytes > sorted[at].from) return false;
    return true;
}

/* Whether the fence needs nothing done for this stream, and launches on it will run. */
static bool is_ready(const Launcher *self, PyObject *handle, void *stream) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("resident"))) return false;
    PyObject *resident = PyObject_GetAttr(self->fence, name);
    bool ready = resident && same(resident, handle);
    Py_XDECREF(resident);
    const Driver *driver = self->driver;
    if (!ready || !driver->copy) return ready;
    void *context;
    int capturing = 0;
    return !driver->current_context(&context) && context == driver->context &&
           !(stream && (driver->is_capturing(stream, &capturing) || capturing));
}

static bool succeeded(const Launcher *self, int status) {
    if (status) Py_XDECREF(PyObject_CallFunction(self->fail, "i", status));
    return !status;
}

/* Gives the result's arrays, and lists the copies into them and back into the arguments. */
static PyObject *list_outputs(const Launcher *self, const Leaves *leaves, Transfer *transfers,
                              size_t *count) {
    *count = SIZE(self->outputs);
    for (const Input *each = self->inputs; each < self->inputs + self->input_count; each++)
        if (each->may_be_written)
            transfers[(*count)++] =
                (Transfer){leaves->addresses[each->leaf], each->buffer, each->nbytes};
    if (self->borrowed != Py_None) return Py_NewRef(self->borrowed);
    PyObject *arrays = PyTuple_New(SIZE(self->outputs));
    for (Py_ssize_t at = 0; arrays && at < SIZE(arrays); at++) {
        PyObject *output = AT(self->outputs, at), *array = PyObject_CallNoArgs(AT(output, 0));
        transfers[at] = self->results[at];
        if (array) PyTuple_SET_ITEM(arrays, at, array);
        if (array && !array_fits(AT(output, 1), array, &transfers[at].to))
            PyErr_SetString(PyExc_SystemError, "A backend allocated an unexpected array.");
        if (PyErr_Occurred()) Py_CLEAR(arrays);
    }
    return arrays;
}

/* Short graphs: a launch is most of their cost, so the copies are nodes, patched at each call. */
static PyObject *replay_patched(const Launcher *self, Leaves *leaves, void *stream) {
    const Driver *driver = self->driver;
    void *executable = (void *)(uintptr_t)self->executable;
    void *last = self->last ? (void *)(uintptr_t)self->last : executable;
    Transfer out[most_in_batch(driver)];
    size_t count;
    PyObject *arrays = list_outputs(self, leaves, out, &count);
    if (!arrays) return NULL;
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = patch(driver, executable, self->gather, leaves->transfers, self->input_count);
    if (!status) status = patch(driver, last, self->scatter, out, count);
    if (!status && !self->last) status = driver->launch_graph(executable, stream);
    Py_END_ALLOW_THREADS
    if (!succeeded(self, status) ||
        (self->last && !(leaves->claim = PyObject_CallOneArg(self->launch, leaves->frame))))
        Py_CLEAR(arrays);
    return arrays;
}

/* Long graphs: the outputs are allocated while the device is already at work. */
static PyObject *replay(const Launcher *self, Leaves *leaves, void *stream) {
    if (self->gather.node || self->scatter.node) return replay_patched(self, leaves, stream);
    const Driver *driver = self->driver;
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = transfer_all(driver, leaves->transfers, self->input_count, stream);
    if (!status && self->executable)
        status = driver->launch_graph((void *)(uintptr_t)self->executable, stream);
    Py_END_ALLOW_THREADS
    if (!succeeded(self, status)) return NULL;
    if (!self->executable && !(leaves->claim = PyObject_CallOneArg(self->launch, leaves->frame)))
        return NULL;
    size_t count;
    PyObject *arrays = list_outputs(self, leaves, leaves->transfers, &count);
    if (!arrays || !count) return arrays;
    Py_BEGIN_ALLOW_THREADS
    status = transfer_all(driver, leaves->transfers, count, stream);
    Py_END_ALLOW_THREADS
    if (!succeeded(self, status)) Py_CLEAR(arrays);
    return arrays;
}

/* The leaves, then the mutable containers, and then the tuples. */
static PyObject *list_of(const Leaves *leaves) {
    PyObject *list = PyList_New(leaves->count + leaves->container_count + leaves->tuple_count);
    Py_ssize_t next = 0;
    for (Py_ssize_t at = 0; list && at < leaves->count; at++)
        PyList_SET_ITEM(list, next++, Py_NewRef(leaves->leaves[at]));
    for (Py_ssize_t at = 0; list && at < leaves->container_count; at++)
        PyList_SET_ITEM(list, next++, Py_NewRef(leaves->containers[at]));
    for (Py_ssize_t at = 0; list && at < leaves->tuple_count; at++)
        PyList_SET_ITEM(list, next++, Py_NewRef(leaves->tuples[at]));
    return list;
}

/* Runs the first stage of a script. It is a miss if the arguments lead down another path. */
static bool start(const Launcher *self, Leaves *leaves) {
    if (self->start == Py_None) return (leaves->frame = Py_NewRef(Py_None));
    PyObject *given = list_of(leaves);
    leaves->frame = given ? PyObject_CallOneArg(self->start, given) : NULL;
    Py_XDECREF(given);
    return leaves->frame && leaves->frame != Py_None;
}

/* `finish` is None for a result that is one array, or `tuple` for a tuple of them. */
static PyObject *make_result(const Launcher *self, Leaves *leaves, PyObject *arrays) {
    if (self->finish == Py_None) return Py_NewRef(AT(arrays, 0));
    if (self->finish == (PyObject *)&PyTuple_Type) return Py_NewRef(arrays);
    PyObject *given = list_of(leaves);
    if (!given) return NULL;
    PyObject *result = PyObject_CallFunctionObjArgs(self->finish, given, arrays, leaves->frame, NULL);
    Py_DECREF(given);
    return result;
}

static void unlock(const Launcher *self) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallNoArgs(self->release));
    PyErr_Restore(type, error, traceback);
}

static int run(const Launcher *self, Leaves *leaves, PyObject **result) {
    PyObject *handle = PyObject_CallNoArgs(self->stream_getter);
    if (!handle) return -1;
    void *stream = PyLong_AsVoidPtr(handle);
    PyObject *locked = PyObject_CallOneArg(self->acquire, Py_False), *arrays = NULL;
    if (locked == Py_True) {
        if (is_ready(self, handle, stream)) arrays = replay(self, leaves, stream);
        unlock(self);
    }
    Py_XDECREF(locked);
    Py_DECREF(handle);
    if (!arrays) return PyErr_Occurred() ? -1 : 0;
    *result = make_result(self, leaves, arrays);
    Py_DECREF(arrays);
    return *result ? 1 : -1;
}

int launcher_try(PyObject *object, PyObject *args, PyObject *kwargs, PyObject **result) {
    const Launcher *self = (Launcher *)object;
    enum { EACH = sizeof(PyObject *) + sizeof(uint64_t) + sizeof(Transfer) };
    uint64_t on_stack[ON_STACK * EACH / sizeof(uint64_t)];
    Py_ssize_t room = self->leaf_count + SIZE(self->outputs);
    uint64_t *memory = room <= ON_STACK ? on_stack : PyMem_Malloc(room * EACH);
    if (!memory) return PyErr_NoMemory(), -1;
    PyObject *containers[MOST_CONTAINERS], *tuples[MOST_CONTAINERS];
    Leaves leaves = {(PyObject **)memory, memory + room, (Transfer *)(memory + 2 * room),
                     .containers = containers, .tuples = tuples};

    int outcome = 0;
    if (arguments_match(self->pattern, args, kwargs, &leaves) && probes_hold(self->modes, NULL) &&
        list_inputs(self, &leaves) && start(self, &leaves) &&
        (self->guards == Py_None || guards_hold(self->guards)))
        outcome = run(self, &leaves, result);
    else if (PyErr_Occurred())
        outcome = -1;

    Py_XDECREF(leaves.frame);
    Py_XDECREF(leaves.claim);
    while (leaves.count) Py_DECREF(leaves.leaves[--leaves.count]);
    while (leaves.container_count) Py_DECREF(containers[--leaves.container_count]);
    while (leaves.tuple_count) Py_DECREF(tuples[--leaves.tuple_count]);
    if (memory != on_stack) PyMem_Free(memory);
    return outcome;
}

void launcher_stamp(PyObject *launcher, long long replays) {
    ((Launcher *)launcher)->last_used = replays;
}

static PyObject *launcher_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *names[] = {
        "pattern", "leaf_count", "modes", "guards", "inputs", "closed_to_readers",
        "closed_to_writers", "stream_getter", "fence", "acquire", "release", "driver", "executable",
        "last", "gather", "scatter", "start", "launch", "outputs", "results", "borrowed", "finish",
        "fail", "keep", NULL};
    Launcher *self = (Launcher *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    Py_ssize_t ignored;
    PyObject *keep, *values = NULL;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "$O!nO!Oy#y#y#OOOOy#KKKKOOO!y#OOOO", names, &PyTuple_Type, &self->pattern,
            &self->leaf_count, &PyTuple_Type, &self->modes, &self->guards, &self->inputs,
            &self->input_count, &self->closed_to_readers.extents, &self->closed_to_readers.count,
            &self->closed_to_writers.extents, &self->closed_to_writers.count, &self->stream_getter,
            &self->fence, &self->acquire, &self->release, &self->driver, &ignored, &self->executable,
            &self->last, &self->gather.node, &self->scatter.node, &self->start, &self->launch,
            &PyTuple_Type, &self->outputs, &self->results, &ignored, &self->borrowed,
            &self->finish, &self->fail, &keep) ||
        !(values = PyDict_Values(kwargs)) || !(self->description = PyList_AsTuple(values)))
        return Py_XDECREF(values), Py_DECREF(self), NULL;
    Py_DECREF(values);
    if (!(self->gather.current = PyMem_Calloc(2 * most_in_batch(self->driver), sizeof(Transfer))))
        return Py_DECREF(self), PyErr_NoMemory();
    self->scatter.current = self->gather.current + most_in_batch(self->driver);
    self->input_count /= sizeof(Input);
    self->closed_to_readers.count /= sizeof(Extent);
    self->closed_to_writers.count /= sizeof(Extent);
    return (PyObject *)self;
}

static int launcher_traverse(Launcher *self, visitproc visit, void *arg) {
    Py_VISIT(self->description);
    return 0;
}

static void launcher_dealloc(Launcher *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->description);
    PyMem_Free(self->gather.current);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef launcher_members[] = {
    {"last_used", T_LONGLONG, offsetof(Launcher, last_used), READONLY},
    {NULL},
};

PyTypeObject LauncherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "unigraph.runner.replay.native._native.Launcher",
    .tp_basicsize = sizeof(Launcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = launcher_new,
    .tp_members = launcher_members,
    .tp_traverse = (traverseproc)launcher_traverse,
    .tp_dealloc = (destructor)launcher_dealloc,
};
