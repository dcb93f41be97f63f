// What a checked kernel does before each access to a run of elements.

#include <stdlib.h>

#define CHECK(access, name, tensors, n_tensors, watched, address, count)                              \
    do {                                                                                              \
        Run run = {(const char *)(address), count, sizeof *(address)};                                \
        if (!is_inside(tensors, n_tensors, run) || holds(run, watched))                               \
            return fault(access, name, tensors, n_tensors, run, program_id);                          \
    } while (0)

typedef struct {
    const char *start;
    long count, element_bytes;
} Run;

INLINE int holds(Run run, const void *address) {
    return address && (uintptr_t)address - (uintptr_t)run.start < run.count * run.element_bytes;
}

INLINE int is_inside(const Argument *tensors, int n_tensors, Run run) {
    for (int i = 0; i < n_tensors; i++) {
        uintptr_t offset = (uintptr_t)run.start - (uintptr_t)tensors[i].pointer;
        if (offset < tensors[i].bytes && run.count * run.element_bytes <= tensors[i].bytes - offset) return 1;
    }
    return run.count == 0;
}

// The message says who went where. It ends the stream, so it is never freed.
static __attribute__((cold, noinline, unused)) const char *fault(
    const char *access, const char *name, const Argument *tensors, int n_tensors, Run run, const int *id) {
    size_t room = strlen(access) + strlen(name) + 160;
    char *text = malloc(room);
    if (!text) return access;
    int is_stray = !is_inside(tensors, n_tensors, run);
    int n = snprintf(text, room, "%s %s %s, in program (%d, %d, %d)", access, is_stray ? "outside" : "to",
                     is_stray ? name : "that element", id[0], id[1], id[2]);
    if (is_stray && n_tensors == 1) {
        long size = tensors->bytes / run.element_bytes;
        long first = ((intptr_t)run.start - (intptr_t)tensors->pointer) / run.element_bytes;
        long stray = first < 0 || first > size ? first : size;
        snprintf(text + n, room - n, ": offset %ld, and it has %ld elements", stray, size);
    }
    return text;
}
