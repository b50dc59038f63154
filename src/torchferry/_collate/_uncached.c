/* A copy that writes past the caches. An ordinary store first reads the line that it overwrites, which for a batch
 * larger than the cache is a third of the traffic. memcpy avoids that only for one huge block, never for many samples.
 */

#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <emmintrin.h>
#include <stdint.h>
#include <string.h>

enum { LINE = 64, WORD = sizeof(__m128i), AHEAD = 16 * LINE };

static void stream(char *target, const char *source, size_t size) {
    size_t done = (0 - (uintptr_t)target) % LINE;
    if (done > size) done = size;
    memcpy(target, source, done);
    for (; size - done >= LINE; done += LINE) {
        if (size - done > AHEAD) _mm_prefetch(source + done + AHEAD, _MM_HINT_NTA); /* The CPU's own stops at a page. */
        for (size_t at = done; at < done + LINE; at += WORD) {
            _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((const __m128i *)(source + at)));
        }
    }
    memcpy(target + done, source + done, size - done);
    _mm_sfence(); /* These stores are unordered, and must land before the batch is announced. */
}

static PyObject *copy(PyObject *module, PyObject *args) {
    unsigned long long target, source, size;
    if (!PyArg_ParseTuple(args, "KKK", &target, &source, &size)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    stream((char *)(uintptr_t)target, (const char *)(uintptr_t)source, size);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("");
}

static PyMethodDef methods[] = {{"copy", copy, METH_VARARGS, "copy(target, source, size), by address"}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_uncached", NULL, 0, methods};

PyMODINIT_FUNC PyInit__uncached(void) { return PyModuleDef_Init(&definition); }
