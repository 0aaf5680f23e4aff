/* Sets a trace function on other threads, which Python 3.11 has no way to do. See traps.py. */
#include <Python.h>

static PyObject *callback;
static PyObject *displaced; /* each trapped thread's own trace function, by its state's id */
static int watchers;        /* how many callers want new threads trapped */
static PyObjectArenaAllocator arenas;
static PyMemAllocatorEx raw;

static void set_function(PyThreadState *thread, Py_tracefunc function) {
    PyThreadState_EnterTracing(thread);
    thread->c_tracefunc = function; /* its object stays, so `sys.gettrace` tells no difference */
    PyThreadState_LeaveTracing(thread);
}

static int on_event(PyObject *object, PyFrameObject *frame, int event, PyObject *argument) {
    PyThreadState *thread = PyThreadState_Get();
    PyObject *id = PyLong_FromUnsignedLongLong(thread->id);
    PyObject *address = id ? PyDict_GetItem(displaced, id) : NULL;
    Py_tracefunc own = address ? (Py_tracefunc)PyLong_AsVoidPtr(address) : NULL;
    if (!id) return -1;
    Py_DECREF(id);
    /* It is taken out first, so that a trap which is set during the callback stays. */
    if (thread->c_tracefunc == on_event) {
        set_function(thread, own);
        PyObject *function = Py_NewRef(callback); /* `set_traps` may replace it during the call */
        PyObject *stays = PyObject_CallOneArg(function, (PyObject *)frame);
        Py_DECREF(function);
        if (!stays) return -1;
        if (stays == Py_True && thread->c_tracefunc == own) set_function(thread, on_event);
        Py_DECREF(stays);
    }
    /* A signal handler may have called `sys.settrace` meanwhile, and so freed `object`. */
    return own && thread->c_traceobj == object ? own(object, frame, event, argument) : 0;
}

/* C code makes a thread's state as it first calls Python. Two hooks precede its first instruction.
 * Its first call allocates a stack, but a generator needs none. The frame evaluator sees both, but
 * Dynamo may have that. */
static void trap_if_new(PyThreadState *thread) {
    if (watchers && thread && !thread->datastack_chunk && !thread->c_tracefunc)
        set_function(thread, on_event);
}

static void *allocate(void *context, size_t size) {
    trap_if_new(_PyThreadState_UncheckedGet());
    return arenas.alloc(context, size);
}

static PyObject *evaluate(PyThreadState *thread, struct _PyInterpreterFrame *frame, int throws) {
    /* It leaves only from the top. One that has come after it calls it, and will put it back. */
    if (!watchers && _PyInterpreterState_GetEvalFrameFunc(thread->interp) == evaluate)
        _PyInterpreterState_SetEvalFrameFunc(thread->interp, _PyEval_EvalFrameDefault);
    trap_if_new(thread);
    return _PyEval_EvalFrameDefault(thread, frame, throws);
}

/* An evaluator makes callers keep their arguments alive, so it is set only as a thread's state is
 * being made. On top of Dynamo's, it would be dropped as that leaves, or be called in a circle. */
static void begin_evaluating(void) {
    PyInterpreterState *interpreter = PyInterpreterState_Main();
    if (watchers && _PyInterpreterState_GetEvalFrameFunc(interpreter) == _PyEval_EvalFrameDefault)
        _PyInterpreterState_SetEvalFrameFunc(interpreter, evaluate);
}

static void *allocate_zeroed(void *context, size_t count, size_t size) {
    if (count == 1 && size == sizeof(PyThreadState)) begin_evaluating();
    return raw.calloc(context, count, size);
}

static PyObject *watch_new_threads(PyObject *module, PyObject *is_on) {
    watchers += is_on == Py_True ? 1 : -1;
    if (!arenas.alloc) {
        PyObject_GetArenaAllocator(&arenas);
        PyObject_SetArenaAllocator(&(PyObjectArenaAllocator){arenas.ctx, allocate, arenas.free});
        PyMem_GetAllocator(PYMEM_DOMAIN_RAW, &raw);
        PyMemAllocatorEx hooked = raw;
        hooked.calloc = allocate_zeroed;
        PyMem_SetAllocator(PYMEM_DOMAIN_RAW, &hooked);
    }
    PyMemAllocatorEx current;
    PyMem_GetAllocator(PYMEM_DOMAIN_RAW, &current);
    if (current.calloc != allocate_zeroed) begin_evaluating(); /* tracemalloc may have dropped it */
    PyThreadState *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Main());
    for (; thread; thread = PyThreadState_Next(thread))
        if (thread->_initialized) trap_if_new(thread);
        else begin_evaluating();
    Py_RETURN_NONE;
}

/* Traps the threads in a set of ids, and those that are outside Python. It runs no Python code and
 * keeps the GIL, so none can end meanwhile. */
static PyObject *set_traps(PyObject *module, PyObject *args) {
    PyObject *wanted, *function;
    if (!PyArg_ParseTuple(args, "O!O", &PySet_Type, &wanted, &function)) return NULL;
    Py_XSETREF(callback, Py_NewRef(function));
    PyThreadState *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    for (; thread; thread = PyThreadState_Next(thread)) {
        /* One with no stack is new, and may still be in the making. */
        if (!thread->datastack_chunk || thread->c_tracefunc == on_event) continue;
        PyObject *ident = PyLong_FromUnsignedLong(thread->thread_id);
        PyObject *id = PyLong_FromUnsignedLongLong(thread->id);
        PyObject *address = PyLong_FromVoidPtr((void *)thread->c_tracefunc);
        int status = ident && id && address ? PySet_Contains(wanted, ident) : -1;
        if (status > 0 || (!status && !thread->cframe->current_frame)) {
            status = PyDict_SetItem(displaced, id, address);
            if (!status) set_function(thread, on_event);
        }
        Py_XDECREF(ident), Py_XDECREF(id), Py_XDECREF(address);
        if (status) return NULL;
    }
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"set_traps", set_traps, METH_VARARGS},
    {"watch_new_threads", watch_new_threads, METH_O},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_trap", NULL, -1, functions};

PyMODINIT_FUNC PyInit__trap(void) {
    displaced = PyDict_New();
    return displaced ? PyModule_Create(&definition) : NULL;
}
