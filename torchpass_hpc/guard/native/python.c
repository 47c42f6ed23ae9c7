/* Runs safetensors_files.py in a Python program that a worker has started, as it imports safetensors. */
#include "guard.h"

/* They are there only in a Python interpreter. */
#define WEAK __attribute__((weak, visibility("default")))
WEAK int PySys_AddAuditHook(int (*)(const char *, void *, void *), void *);
WEAK void *PyTuple_GetItem(void *, ssize_t);
WEAK int PyUnicode_CompareWithASCIIString(void *, const char *);
WEAK void *PyDict_New(void);
WEAK void *PyRun_FileExFlags(FILE *, const char *, int, void *, void *, int, void *);
enum { PY_FILE_INPUT = 257 };

static int on_event(const char *event, void *arguments, void *unused) {
    static bool is_done;
    if (is_done || !shared || strcmp(event, "import") ||
        PyUnicode_CompareWithASCIIString(PyTuple_GetItem(arguments, 0), "safetensors._safetensors_rust"))
        return 0;
    char path[PATH_MAX];
    is_done = true;
    if (!read_link(shared->library, path)) strcpy(path, shared->library);
    *strrchr(path, '/') = 0;
    FILE *file = join(path, path, "/../", "safetensors_files.py") ? REAL(fopen)(path, "re") : NULL;
    void *globals = file ? PyDict_New() : NULL;
    return !globals || PyRun_FileExFlags(file, path, PY_FILE_INPUT, globals, globals, true, NULL) ? 0 : -1;
}

/* Not before its first import, by when Python has chosen the allocator that will free the hook. */
void follow_python(const char *opened) {
    static bool is_done;
    if (is_done || !PySys_AddAuditHook || !opened || !strstr(opened, ".py")) return;
    is_done = true;
    if (strchr(shared->library, '/')) PySys_AddAuditHook(on_event, NULL);
}
