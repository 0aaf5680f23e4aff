/* A counter that is kept in C, as a module and for ctypes. With LAUNCHES, it names CUDA's driver. */
#include <Python.h>

#ifdef LAUNCHES
const char *driver = "libcuda.so.1";
#endif

static long count;

long tally_next(void) { return ++count; }
long tally_one(void) { return 1; }
void tally_reset(void) { count = 0; }

static PyObject *next(PyObject *self, PyObject *unused) { return PyLong_FromLong(tally_next()); }
static PyObject *one(PyObject *self, PyObject *unused) { return PyLong_FromLong(1); }
static PyObject *get(PyObject *self, void *unused) { return next(self, NULL); }
static int set(PyObject *self, PyObject *value, void *unused) { return tally_next(), 0; }
static PyObject *as_float(PyObject *self) { return PyFloat_FromDouble(tally_next()); }
static PyObject *call(PyObject *self, PyObject *args, PyObject *kwargs) { return next(self, NULL); }

static PyMethodDef methods[] = {{"next", next, METH_NOARGS}, {"one", one, METH_NOARGS}, {NULL}};
static PyGetSetDef properties[] = {{"fresh", get, set}, {NULL}};
static PyNumberMethods number = {.nb_float = as_float};
static PyMappingMethods mapping = {.mp_subscript = next};

/* The names have no module in them, so these classes claim to be builtins, as many do. */
#define CLASS(name, ...) \
    static PyTypeObject name = {PyVarObject_HEAD_INIT(NULL, 0).tp_name = #name, \
                                .tp_basicsize = sizeof(PyObject), .tp_new = PyType_GenericNew, __VA_ARGS__}
CLASS(Counter, .tp_methods = methods, .tp_getset = properties);
CLASS(Table, .tp_as_mapping = &mapping);
CLASS(Number, .tp_as_number = &number);
CLASS(Callable, .tp_call = call);

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tally", NULL, -1, methods};

PyMODINIT_FUNC PyInit_tally(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module || PyModule_AddType(module, &Counter) || PyModule_AddType(module, &Table) ||
        PyModule_AddType(module, &Callable) || PyModule_AddType(module, &Number))
        return NULL;
    return module;
}
