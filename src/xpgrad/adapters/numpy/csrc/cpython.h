/* The part of CPython's API that built-in functions use, so that no Python.h is needed.
 *
 * A BUILTIN is called with the GIL and without ctypes' conversions: see `native.builtin`. */
#pragma once
#include "common.h"

typedef struct Object {
    char header[OBJECT_HEADER - sizeof(void *)];
    const struct Object *type;
} Object;

#define BUILTIN(name) \
    __attribute__((visibility("default"))) Object *name(Object *self, Object **args, intptr_t count)

/* `build.py` reads these names from this file, and fills in the addresses. */
extern __attribute__((visibility("default"))) struct Python {
    void (*Py_IncRef)(Object *);
    void (*Py_DecRef)(Object *);
    Object *(*PyErr_NoMemory)(void);
    void *(*PyEval_SaveThread)(void);
    void (*PyEval_RestoreThread)(void *);
    const idx *(*PyBytes_AsString)(Object *);
    int (*PyDict_Next)(Object *, intptr_t *, Object **, Object **);
    intptr_t (*PyDict_Size)(Object *);
    Object *(*PyLong_FromLongLong)(long long);
    unsigned long long (*PyLong_AsUnsignedLongLongMask)(Object *);
    Object *(*PyMapping_Values)(Object *);
    Object *(*PyObject_GetAttr)(Object *, Object *);
    Object *(*PyObject_GetItem)(Object *, Object *);
    int (*PyObject_IsTrue)(Object *);
    Object *(*PyObject_RichCompare)(Object *, Object *, int);
    Object *(*PyObject_Vectorcall)(Object *, Object **, size_t, Object *);
    Object *(*PyObject_VectorcallMethod)(Object *, Object **, size_t, Object *);
    Object *(*PySequence_Tuple)(Object *);
    Object *(*PyTuple_GetItem)(Object *, intptr_t);
    Object *(*PyTuple_New)(intptr_t);
    int (*PyTuple_SetItem)(Object *, intptr_t, Object *);
    intptr_t (*PyTuple_Size)(Object *);
} python;

/* The fields that follow those of `Array` in an ndarray. */
typedef struct {
    Array head;
    const void *base, *dtype;
    int flags;
} WholeArray;
enum { C_CONTIGUOUS = 1, ALIGNED = 0x100, WRITEABLE = 0x400 };

INLINE Object *owned(Object *x) { return python.Py_IncRef(x), x; }
