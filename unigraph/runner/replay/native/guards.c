/* Checks a function's state: `GuardSet.check`, without the interpreter. */
#include "native.h"

/* Up to 3.12 a dict has a tag that every change renews. Later versions compare the items. */
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#define TAG(dict) (((PyDictObject *)(dict))->ma_version_tag)
#else
#define TAG(dict) 0
#endif

enum {
    EMPTY_DICTS, DICTS, ENTRIES, ITERABLES, INSTANCES, FUNCTIONS, CELLS, ARRAYS, PROBES,
    FOOTPRINTS, MISSING, PARTS
};

typedef struct {
    PyObject_HEAD
    PyObject *parts;
    uint64_t *tags;
} Guards;

/* `expected` has each key followed by its value, or by `any` where that does not count. */
static bool dict_holds(PyObject *dict, PyObject *expected, PyObject *any) {
    if (2 * PyDict_GET_SIZE(dict) != SIZE(expected)) return false;
    PyObject *key, *value;
    Py_ssize_t position = 0, at = 0;
    bool holds = true;
    while (holds && at < SIZE(expected) && PyDict_Next(dict, &position, &key, &value)) {
        if (AT(expected, at + 1) == any) value = any;
        if (key != AT(expected, at) || value != AT(expected, at + 1)) {
            Py_INCREF(key), Py_INCREF(value);
            holds = same(key, AT(expected, at)) && same(value, AT(expected, at + 1));
            Py_DECREF(key), Py_DECREF(value);
        }
        at += 2;
    }
    return holds && at == SIZE(expected);
}

/* The same for some of a dict's entries. Those that it must lack are followed by `missing`. */
static bool entries_hold(PyObject *dict, PyObject *expected, PyObject *missing) {
    bool holds = true;
    for (Py_ssize_t at = 0; holds && at < SIZE(expected); at += 2) {
        PyObject *value = PyDict_GetItem(dict, AT(expected, at));
        value = Py_NewRef(value ? value : missing);
        holds = same(value, AT(expected, at + 1));
        Py_DECREF(value);
    }
    return holds;
}

typedef bool (*DictCheck)(PyObject *, PyObject *, PyObject *);

static bool dicts_hold(PyObject *part, uint64_t *tags, DictCheck check, PyObject *missing) {
    for (Py_ssize_t at = 0; at < SIZE(part); at += 2) {
        uint64_t tag = TAG(AT(part, at));
        if (tag && tag == tags[at / 2]) continue;
        if (!check(AT(part, at), AT(part, at + 1), missing)) return false;
        tags[at / 2] = tag;
    }
    return true;
}

static bool function_holds(PyObject *const *row) {
    PyObject *defaults = PyFunction_GET_DEFAULTS(row[0]);
    PyObject *keywords = PyFunction_GET_KW_DEFAULTS(row[0]);
    return PyFunction_GET_CODE(row[0]) == row[1] && (defaults ? defaults : Py_None) == row[2] &&
           (keywords ? keywords : Py_None) == row[3];
}

static bool iterable_holds(PyObject *iterable, PyObject *expected) {
    Py_ssize_t count = SIZE(expected), at = 0;
    if (!count && PySet_CheckExact(iterable)) return !PySet_GET_SIZE(iterable);
    if (PyList_CheckExact(iterable) && PyList_GET_SIZE(iterable) == count) {
        while (at < count && PyList_GET_ITEM(iterable, at) == AT(expected, at)) at++;
        if (at == count) return true;
        at = 0;
    }
    PyObject *iterator = PyObject_GetIter(iterable), *item;
    bool holds = iterator;
    while (holds && (item = PyIter_Next(iterator))) {
        holds = at < count && same(item, AT(expected, at++));
        Py_DECREF(item);
    }
    Py_XDECREF(iterator);
    if (PyErr_Occurred()) holds = false, PyErr_Clear();
    return holds && at == count;
}

static bool instance_holds(PyObject *instance, PyObject *type, PyObject *expected) {
    if ((PyObject *)Py_TYPE(instance) != type) return false;
    PyObject *namespace = PyObject_GenericGetDict(instance, NULL);
    if (!namespace) PyErr_Clear();
    Py_XDECREF(namespace);
    return namespace == expected;
}

static bool cell_holds(PyObject *cell, PyObject *expected) {
    PyObject *value = PyCell_GET(cell);
    if (value == expected || !value) return value;
    Py_INCREF(value);
    bool holds = same(value, expected);
    Py_DECREF(value);
    return holds;
}

/* Whether there is a footprint, and that is as it was. See `_copy_of` in guards.py. */
static bool is_unchanged(const uint64_t *copy) {
    const uint64_t *end = copy + 1 + copy[0];
    for (const uint64_t *range = copy + 1; range < end; range += 2 + range[1]) {
        const uint64_t *now = (const uint64_t *)(uintptr_t)range[0];
        uint64_t differences = 0;
        for (uint64_t at = 0; at < range[1]; at++) differences |= now[at] ^ range[2 + at];
        if (differences) return false; /* the next range may have been freed */
    }
    return copy[0];
}

bool guards_hold(PyObject *object) {
    Guards *self = (Guards *)object;
    PyObject *part = AT(self->parts, EMPTY_DICTS);
    Py_ssize_t items = 0;
    for (Py_ssize_t at = 0; at < SIZE(part); at++) items |= PyDict_GET_SIZE(AT(part, at));
    if (items) return false;

    PyObject *missing = AT(self->parts, MISSING);
    part = AT(self->parts, DICTS);
    if (!dicts_hold(part, self->tags, dict_holds, missing) ||
        !dicts_hold(AT(self->parts, ENTRIES), self->tags + SIZE(part) / 2, entries_hold, missing))
        return false;
    part = AT(self->parts, FUNCTIONS);
    for (Py_ssize_t at = 0; at < SIZE(part); at += 4)
        if (!function_holds(&AT(part, at))) return false;
    part = AT(self->parts, ITERABLES);
    for (Py_ssize_t at = 0; at < SIZE(part); at += 2)
        if (!iterable_holds(AT(part, at), AT(part, at + 1))) return false;
    part = AT(self->parts, INSTANCES);
    for (Py_ssize_t at = 0; at < SIZE(part); at += 3)
        if (!instance_holds(AT(part, at), AT(part, at + 1), AT(part, at + 2))) return false;
    part = AT(self->parts, CELLS);
    for (Py_ssize_t at = 0; at < SIZE(part); at += 2)
        if (!cell_holds(AT(part, at), AT(part, at + 1))) return false;
    part = AT(self->parts, ARRAYS);
    const uint64_t *copy = (const uint64_t *)PyBytes_AS_STRING(AT(self->parts, FOOTPRINTS));
    for (Py_ssize_t at = 0; at < SIZE(part); at += 2, copy += 1 + copy[0])
        if (!is_unchanged(copy) && !array_is_in_place(AT(part, at + 1), AT(part, at))) return false;
    part = AT(self->parts, PROBES);
    for (Py_ssize_t at = 0; at < SIZE(part); at++, copy += 1 + copy[0])
        if (!is_unchanged(copy) && !probe_holds(AT(part, at), NULL)) return false;
    return true;
}

static PyObject *guards_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    if (SIZE(args) != PARTS) return PyErr_Format(PyExc_TypeError, "Guards takes %d parts.", PARTS);
    Guards *self = (Guards *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->parts = Py_NewRef(args);
    self->tags = PyMem_Calloc(SIZE(AT(args, DICTS)) + SIZE(AT(args, ENTRIES)) + 1, sizeof(uint64_t));
    if (!self->tags) return Py_DECREF(self), PyErr_NoMemory();
    return (PyObject *)self;
}

static PyObject *guards_call(PyObject *self, PyObject *args, PyObject *kwargs) {
    return PyBool_FromLong(guards_hold(self));
}

static int guards_traverse(Guards *self, visitproc visit, void *arg) {
    Py_VISIT(self->parts);
    return 0;
}

static void guards_dealloc(Guards *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->parts);
    PyMem_Free(self->tags);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject GuardsType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "unigraph.runner.replay.native._native.Guards",
    .tp_basicsize = sizeof(Guards),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = guards_new,
    .tp_call = guards_call,
    .tp_traverse = (traverseproc)guards_traverse,
    .tp_dealloc = (destructor)guards_dealloc,
};
