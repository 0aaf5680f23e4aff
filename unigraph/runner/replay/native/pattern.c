/* Matches a call's arguments against the pattern that a launcher serves, and lists their leaves. */
#include "native.h"

/* The first item of each node of a pattern. */
enum { SEQUENCE, DICT, VALUE, OBJECT, IN_PLACE, COPIED, REPEAT, TRACED, RECORD };

static bool is_target(PyObject *reference, PyObject *value) {
    if (!PyWeakref_CheckRefExact(AT(reference, 0))) return AT(reference, 1) == value;
    PyObject *target = PyObject_CallNoArgs(AT(reference, 0));
    Py_XDECREF(target);
    return target == value && target != Py_None;
}

static bool has_form(PyObject *node, PyObject *value) {
    PyObject *form = PyObject_CallOneArg(AT(node, 1), value);
    bool fits = form && PyObject_RichCompareBool(form, AT(node, 2), Py_EQ) > 0;
    Py_XDECREF(form);
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return fits;
}

static bool matches(PyObject *node, PyObject *value, Leaves *leaves);

/* One list or dict in two places is another structure than two equal ones. */
static bool is_new(PyObject *container, Leaves *leaves) {
    for (Py_ssize_t at = 0; at < leaves->container_count; at++)
        if (leaves->containers[at] == container) return false;
    leaves->containers[leaves->container_count++] = Py_NewRef(container);
    return true;
}

static bool items_match(PyObject *node, PyObject *value, Leaves *leaves) {
    PyObject *children = AT(node, 2);
    for (Py_ssize_t at = 0; Py_SIZE(value) == SIZE(children); at++) {
        if (at == SIZE(children)) return true;
        PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(value, at));
        bool fits = matches(AT(children, at), item, leaves);
        Py_DECREF(item);
        if (!fits) break;
    }
    return false;
}

static bool sequence_matches(PyObject *node, PyObject *value, Leaves *leaves) {
    if ((PyObject *)Py_TYPE(value) != AT(node, 1)) return false;
    if (PyList_CheckExact(value)) return is_new(value, leaves) && items_match(node, value, leaves);
    if (SIZE(AT(node, 2))) leaves->tuples[leaves->tuple_count++] = Py_NewRef(value);
    return items_match(node, value, leaves);
}

static bool entries_match(PyObject *node, PyObject *value, Leaves *leaves) {
    PyObject *keys = AT(node, 1), *key, *item;
    if (!PyDict_CheckExact(value) || PyDict_GET_SIZE(value) != SIZE(keys)) return false;
    Py_ssize_t position = 0;
    for (Py_ssize_t at = 0; at < SIZE(keys); at++) {
        if (!PyDict_Next(value, &position, &key, &item)) return false;
        Py_INCREF(key), Py_INCREF(item);
        bool fits = same(key, AT(keys, at)) && matches(AT(AT(node, 2), at), item, leaves);
        Py_DECREF(key), Py_DECREF(item);
        if (!fits) return false;
    }
    return true;
}

static bool record_matches(PyObject *node, PyObject *value, Leaves *leaves) {
    if ((PyObject *)Py_TYPE(value) != AT(node, 3) || !is_new(value, leaves)) return false;
    PyObject *attributes = PyObject_GenericGetDict(value, NULL);
    if (!attributes) return PyErr_Clear(), false;
    bool fits = entries_match(node, attributes, leaves);
    Py_DECREF(attributes);
    return fits;
}

static bool matches(PyObject *node, PyObject *value, Leaves *leaves) {
    long tag = PyLong_AsLong(AT(node, 0));
    if (tag == SEQUENCE) return sequence_matches(node, value, leaves);
    if (tag == DICT) return is_new(value, leaves) && entries_match(node, value, leaves);
    if (tag == RECORD) return record_matches(node, value, leaves);
    uint64_t *address = &leaves->addresses[leaves->count];
    leaves->leaves[leaves->count++] = Py_NewRef(value);
    switch (tag) {
    case VALUE: return same(value, AT(node, 1));
    case OBJECT: return is_target(AT(node, 1), value);
    case REPEAT: return value == leaves->leaves[PyLong_AsSsize_t(AT(node, 1))];
    case TRACED: return has_form(node, value);
    case IN_PLACE:
        return (AT(node, 2) == Py_None || is_target(AT(node, 2), value)) &&
               array_is_in_place(AT(node, 1), value);
    default: return array_fits(AT(node, 1), value, address) && !has_attributes(value);
    }
}

bool arguments_match(PyObject *pattern, PyObject *args, PyObject *kwargs, Leaves *leaves) {
    return PyTuple_CheckExact(args) && items_match(AT(pattern, 0), args, leaves) &&
           entries_match(AT(pattern, 1), kwargs, leaves);
}
