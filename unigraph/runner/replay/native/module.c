/* The module, and `FastPath`: the launchers that a call tries before it takes the Python path. */
#include "native.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    PyObject *launchers; /* a list, the most recently used first */
    long long replays, native_replays;
    long long due;       /* with this many replays, calls take the Python path */
} FastPath;

static void move_to_front(PyObject *list, Py_ssize_t at, PyObject *launcher) {
    /* Another thread, or the collector, may have changed the list during the launch. */
    if (at >= PyList_GET_SIZE(list) || PyList_GET_ITEM(list, at) != launcher) return;
    for (; at; at--) PyList_SET_ITEM(list, at, PyList_GET_ITEM(list, at - 1));
    PyList_SET_ITEM(list, 0, launcher);
}

/* Gives the result, or the fast path itself for a miss. */
static PyObject *fast_path_attempt(FastPath *self, PyObject *const *given, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "attempt takes args and kwargs.");
    PyObject *result = NULL;
    int outcome = 0;
    if (self->replays >= self->due) return Py_NewRef(self);
    for (Py_ssize_t at = 0; !outcome && at < PyList_GET_SIZE(self->launchers); at++) {
        PyObject *launcher = Py_NewRef(PyList_GET_ITEM(self->launchers, at));
        if (Py_IS_TYPE(launcher, &LauncherType))
            outcome = launcher_try(launcher, given[0], given[1], &result);
        if (outcome > 0) {
            launcher_stamp(launcher, self->replays++);
            self->native_replays++;
            move_to_front(self->launchers, at, launcher);
        }
        Py_DECREF(launcher);
    }
    return outcome ? result : Py_NewRef(self);
}

static PyObject *fast_path_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    FastPath *self = (FastPath *)type->tp_alloc(type, 0);
    if (self && !(self->launchers = PyList_New(0))) Py_CLEAR(self);
    if (self) self->due = LLONG_MAX;
    return (PyObject *)self;
}

static int fast_path_traverse(FastPath *self, visitproc visit, void *arg) {
    Py_VISIT(self->launchers);
    return 0;
}

static void fast_path_dealloc(FastPath *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->launchers);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef fast_path_members[] = {
    {"launchers", T_OBJECT_EX, offsetof(FastPath, launchers), READONLY},
    {"replays", T_LONGLONG, offsetof(FastPath, replays), 0},
    {"due", T_LONGLONG, offsetof(FastPath, due), 0},
    {"native_replays", T_LONGLONG, offsetof(FastPath, native_replays), READONLY},
    {NULL},
};

static PyMethodDef fast_path_methods[] = {
    {"attempt", (PyCFunction)(void (*)(void))fast_path_attempt, METH_FASTCALL},
    {NULL},
};

static PyTypeObject FastPathType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "unigraph.runner.replay.native._native.FastPath",
    .tp_basicsize = sizeof(FastPath),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = fast_path_new,
    .tp_members = fast_path_members,
    .tp_methods = fast_path_methods,
    .tp_traverse = (traverseproc)fast_path_traverse,
    .tp_dealloc = (destructor)fast_path_dealloc,
};

static PyMethodDef functions[] = {
    {"describe_tensor", describe_tensor, METH_VARARGS},
    {"are_alike", are_alike, METH_VARARGS},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *values = PyImport_ImportModule("unigraph.values");
    python_same = values ? PyObject_GetAttrString(values, "same") : NULL;
    Py_XDECREF(values);
    PyObject *module = python_same ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddType(module, &FastPathType) || PyModule_AddType(module, &GuardsType) ||
                   PyModule_AddType(module, &LauncherType) ||
                   PyModule_AddIntMacro(module, MOST_CONTAINERS)))
        Py_CLEAR(module);
    return module;
}
