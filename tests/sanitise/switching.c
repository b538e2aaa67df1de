/* Linked around the calls with which the extension allocates and frees, since any of them can run a finalizer that lets
 * another thread in. One in SWITCH_ODDS of them does so here. */

#include <Python.h>

static void maybe_switch(void) {
    static long odds = -1;
    if (odds < 0)
        odds = getenv("SWITCH_ODDS") ? atol(getenv("SWITCH_ODDS")) : 0;
    if (odds && random() % odds == 0) {
        Py_BEGIN_ALLOW_THREADS
        usleep(random() % 16 ? 1 : 1000); /* The longer nap lets whole calls begin and end. */
        Py_END_ALLOW_THREADS
    }
}

#define SWITCH_BEFORE(allocator, parameters, arguments) \
    PyObject *__real_##allocator parameters;            \
    PyObject *__wrap_##allocator parameters {           \
        maybe_switch();                                 \
        return __real_##allocator arguments;            \
    }

SWITCH_BEFORE(PyTuple_New, (Py_ssize_t size), (size))
SWITCH_BEFORE(PyList_New, (Py_ssize_t size), (size))
SWITCH_BEFORE(PyDict_New, (void), ())

void __real__Py_Dealloc(PyObject *object);

void __wrap__Py_Dealloc(PyObject *object) {
    int could_hold_anything = PyType_IS_GC(Py_TYPE(object));
    __real__Py_Dealloc(object);
    if (could_hold_anything)
        maybe_switch();
}
