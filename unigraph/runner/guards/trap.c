/* Sets a trace function on another thread, which Python 3.11 has no way to do. See traps.py. */
#include <Python.h>

static PyObject *callback;
static PyObject *displaced; /* each trapped thread's own trace function, by the thread's id */

static void set_function(PyThreadState *thread, Py_tracefunc function) {
    PyThreadState_EnterTracing(thread);
    thread->c_tracefunc = function; /* its object stays, so `sys.gettrace` tells no difference */
    PyThreadState_LeaveTracing(thread);
}

static int on_event(PyObject *object, PyFrameObject *frame, int event, PyObject *argument) {
    PyThreadState *thread = PyThreadState_Get();
    PyObject *id = PyLong_FromUnsignedLong(thread->thread_id);
    PyObject *address = id ? PyDict_GetItem(displaced, id) : NULL;
    Py_tracefunc own = address ? (Py_tracefunc)PyLong_AsVoidPtr(address) : NULL;
    if (!id) return -1;
    Py_DECREF(id);
    /* It is taken out first, so that a trap which is set during the callback stays. */
    if (thread->c_tracefunc == on_event) {
        set_function(thread, own);
        PyObject *function = Py_NewRef(callback); /* `set_trap` may replace it during the call */
        PyObject *stays = PyObject_CallOneArg(function, (PyObject *)frame);
        Py_DECREF(function);
        if (!stays) return -1;
        if (stays == Py_True && thread->c_tracefunc == own) set_function(thread, on_event);
        Py_DECREF(stays);
    }
    /* A signal handler may have called `sys.settrace` meanwhile, and so freed `object`. */
    return own && thread->c_traceobj == object ? own(object, frame, event, argument) : 0;
}

/* Runs no Python code and keeps the GIL, so the thread cannot end meanwhile. */
static PyObject *set_trap(PyObject *module, PyObject *args) {
    PyObject *id, *function;
    if (!PyArg_ParseTuple(args, "O!O", &PyLong_Type, &id, &function)) return NULL;
    Py_XSETREF(callback, Py_NewRef(function));
    unsigned long wanted = PyLong_AsUnsignedLongMask(id);
    PyThreadState *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    for (; thread; thread = PyThreadState_Next(thread)) {
        /* A thread that has not begun has no frame, and still the id of the one that started it. */
        if (thread->thread_id != wanted || !thread->cframe->current_frame) continue;
        if (thread->c_tracefunc == on_event) continue;
        PyObject *address = PyLong_FromVoidPtr((void *)thread->c_tracefunc);
        int status = address ? PyDict_SetItem(displaced, id, address) : -1;
        Py_XDECREF(address);
        if (status) return NULL;
        set_function(thread, on_event);
    }
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"set_trap", set_trap, METH_VARARGS}, {NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_trap", NULL, -1, functions};

PyMODINIT_FUNC PyInit__trap(void) {
    displaced = PyDict_New();
    return displaced ? PyModule_Create(&definition) : NULL;
}
