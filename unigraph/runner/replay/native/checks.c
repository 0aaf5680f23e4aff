/* Comparing values and arrays with what a graph saw. */
#include "native.h"

PyObject *python_same;

static bool is_true(int outcome) {
    if (outcome < 0) PyErr_Clear();
    return outcome > 0;
}

bool same_slowly(PyObject *one, PyObject *other) {
    if (Py_TYPE(one) != Py_TYPE(other)) return false;
    if (PyLong_CheckExact(one) || PyUnicode_CheckExact(one))
        return is_true(PyObject_RichCompareBool(one, other, Py_EQ));
    if (PyFloat_CheckExact(one)) {
        double left = PyFloat_AS_DOUBLE(one), right = PyFloat_AS_DOUBLE(other);
        return !memcmp(&left, &right, sizeof left);
    }
    if (PyTuple_CheckExact(one) && SIZE(one) == SIZE(other)) {
        Py_ssize_t at = 0;
        while (at < SIZE(one) && AT(one, at) == AT(other, at)) at++;
        if (at == SIZE(one)) return true;
    }
    PyObject *answer = PyObject_CallFunctionObjArgs(python_same, one, other, NULL);
    bool equal = is_true(answer ? answer == Py_True : -1);
    Py_XDECREF(answer);
    return equal;
}

static PyObject *ask(PyObject *probe, PyObject *subject) {
    if (!subject) return PyObject_CallNoArgs(probe);
    if (Py_IS_TYPE(probe, &PyGetSetDescr_Type))
        return PyGetSetDescr_Type.tp_descr_get(probe, subject, NULL);
    return PyObject_CallOneArg(probe, subject);
}

bool probe_holds(PyObject *probe, PyObject *subject) {
    PyObject *answer = ask(AT(probe, 0), subject);
    bool holds = is_true(answer ? same(answer, AT(probe, 1)) : -1);
    Py_XDECREF(answer);
    return holds;
}

bool probes_hold(PyObject *probes, PyObject *subject) {
    for (Py_ssize_t at = 0; at < SIZE(probes); at++)
        if (!probe_holds(AT(probes, at), subject)) return false;
    return true;
}

/* DLPack's DLTensor, with the device, the number of axes and the dtype kept together. */
typedef struct {
    int32_t device_type, device_id, ndim;
    uint32_t dtype;
} Kind;

typedef struct {
    uint64_t data;
    Kind kind;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

typedef int (*Reader)(PyObject *, Tensor *);

/* What `describe_tensor` gives. The shape and then the strides follow. */
typedef struct {
    Reader read;
    uint64_t address;
    Kind kind;
} Header;

PyObject *describe_tensor(PyObject *module, PyObject *args) {
    unsigned long long reader;
    PyObject *array;
    Tensor tensor;
    if (!PyArg_ParseTuple(args, "KO", &reader, &array)) return NULL;
    Reader read = (Reader)(uintptr_t)reader;
    if (read(array, &tensor)) return NULL;
    size_t axes = tensor.kind.ndim * sizeof(int64_t);
    if (axes && !tensor.strides) return PyErr_Format(PyExc_BufferError, "No strides are given.");
    PyObject *packed = PyBytes_FromStringAndSize(NULL, sizeof(Header) + 2 * axes);
    if (!packed) return NULL;
    Header *header = (Header *)PyBytes_AS_STRING(packed);
    *header = (Header){read, tensor.data + tensor.byte_offset, tensor.kind};
    if (axes) {
        memcpy(header + 1, tensor.shape, axes);
        memcpy((char *)(header + 1) + axes, tensor.strides, axes);
    }
    return packed;
}

static bool tensor_fits(const Header *header, PyObject *array, uint64_t *address) {
    Tensor tensor;
    if (header->read(array, &tensor)) return is_true(-1);
    if (memcmp(&tensor.kind, &header->kind, sizeof(Kind))) return false;
    const int64_t *shape = (const int64_t *)(header + 1), *strides = shape + tensor.kind.ndim;
    for (int axis = 0; axis < tensor.kind.ndim; axis++)
        if (tensor.shape[axis] != shape[axis] || !tensor.strides ||
            tensor.strides[axis] != strides[axis])
            return false;
    *address = tensor.data + tensor.byte_offset;
    return true;
}

/* For frameworks without DLPack's table: a getter gives a tuple that starts with the address. */
static bool fields_fit(PyObject *getter, PyObject *expected, PyObject *array, uint64_t *address) {
    PyObject *fields = PyObject_CallOneArg(getter, array);
    if (!fields) return is_true(-1);
    bool fits = PyTuple_Check(fields) && SIZE(fields) == SIZE(expected);
    for (Py_ssize_t at = 1; fits && at < SIZE(fields); at++)
        fits = is_true(PyObject_RichCompareBool(AT(fields, at), AT(expected, at), Py_EQ));
    if (fits) *address = PyLong_AsUnsignedLongLongMask(AT(fields, 0));
    Py_DECREF(fields);
    return fits;
}

/* Whether the probes need not be asked. See `_flags_of` in arrays.py. */
static bool has_flags(PyObject *flags, PyObject *array) {
    const uint64_t *words = (const uint64_t *)PyBytes_AS_STRING(flags);
    size_t count = PyBytes_GET_SIZE(flags) / sizeof *words;
    const char *inner = count ? *(const char **)((const char *)array + words[0]) : NULL;
    for (size_t at = 1; inner && at < count; at += 2)
        if (*(const uint64_t *)(inner + words[at]) != words[at + 1]) return false;
    return inner;
}

static bool has_traits(PyObject *description, PyObject *array) {
    return has_flags(AT(description, 4), array) || probes_hold(AT(description, 3), array);
}

/* A description is (type, getter or None, what was read, probes, flags). */
bool array_fits(PyObject *description, PyObject *array, uint64_t *address) {
    PyObject *getter = AT(description, 1), *expected = AT(description, 2);
    if ((PyObject *)Py_TYPE(array) != AT(description, 0)) return false;
    bool fits = getter == Py_None
                    ? tensor_fits((Header *)PyBytes_AS_STRING(expected), array, address)
                    : fields_fit(getter, expected, array, address);
    return fits && has_traits(description, array);
}

bool array_is_in_place(PyObject *description, PyObject *array) {
    PyObject *expected = AT(description, 2);
    uint64_t address;
    return array_fits(description, array, &address) &&
           address == (AT(description, 1) == Py_None
                           ? ((Header *)PyBytes_AS_STRING(expected))->address
                           : PyLong_AsUnsignedLongLongMask(AT(expected, 0)));
}

bool has_attributes(PyObject *array) {
    /* Private, but the public getter would make a dict for every array that has none. */
    PyObject **namespace = _PyObject_GetDictPtr(array);
    return namespace && *namespace && PyDict_GET_SIZE(*namespace);
}

static bool is_alike(PyObject *description, PyObject *array) {
    if ((PyObject *)Py_TYPE(array) != AT(description, 0) || AT(description, 1) != Py_None)
        return false;
    const Header *header = (Header *)PyBytes_AS_STRING(AT(description, 2));
    Tensor tensor;
    if (header->read(array, &tensor)) return is_true(-1);
    return !memcmp(&tensor.kind, &header->kind, sizeof(Kind)) && has_traits(description, array) &&
           !has_attributes(array);
}

/* Whether each array of a tuple fits its description in all but address, sizes and strides. */
PyObject *are_alike(PyObject *module, PyObject *args) {
    PyObject *descriptions, *arrays;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &descriptions, &PyTuple_Type, &arrays))
        return NULL;
    bool alike = SIZE(descriptions) == SIZE(arrays);
    for (Py_ssize_t at = 0; alike && at < SIZE(arrays); at++)
        alike = is_alike(AT(descriptions, at), AT(arrays, at));
    return PyBool_FromLong(alike);
}
