// What a checked kernel does before each access to a run of elements, and in each step of a loop.
// It has four more arguments after its own: the watched element, a time limit, a stopwatch, and its footprints.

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

// Which memory a launch really used, for finding races between streams. A list of these ends with a null start.
typedef struct {
    const char *start;
    uint64_t bytes, shift;  // a cell stands for 2^shift bytes
    uint8_t *cells[3];      // for loads, stores and atomics. Before each is a byte that says whether it has any
    uint8_t *notes;         // if not null: whether two programs met at a cell, then which chunks have a mark
} Footprint;

enum { STORES = 1, CHUNK_SHIFT = 16, SEVERAL = 255 };

// A cell says which program used it. Programs that are a multiple of 251 apart look the same.
#define MARK(footprints, kind, address, count)                                                      \
    if (footprints)                                                                                 \
    mark((Footprint *)(footprints), kind, (Run){(const char *)(address), count, sizeof *(address)}, \
         1 + (program_id[0] + grid[0] * (program_id[1] + (uint64_t)grid[1] * program_id[2])) % 251)

static __attribute__((noinline, unused)) void mark(Footprint *footprint, int kind, Run run, uint8_t program) {
    if (run.count <= 0) return;
    for (; footprint->start; footprint++) {
        uintptr_t first = (uintptr_t)run.start - (uintptr_t)footprint->start;
        uintptr_t last = first + run.count * run.element_bytes - 1;
        if (first >= footprint->bytes || last >= footprint->bytes) continue;
        uint8_t *cells = footprint->cells[kind], *notes = footprint->notes, have_met = 0;
        if (!cells[-1]) cells[-1] = 1;
        first >>= footprint->shift, last >>= footprint->shift;
        if (!notes) return (void)memset(cells + first, 1, last - first + 1);

        for (uintptr_t chunk = first >> CHUNK_SHIFT; chunk <= last >> CHUNK_SHIFT; chunk++)
            if (!notes[1 + chunk]) notes[1 + chunk] = 1;
        for (uintptr_t i = first; i <= last; i++) cells[i] = !cells[i] | (cells[i] == program) ? program : SEVERAL;
        for (int other = 0; other < 3; other++) {
            const uint8_t *theirs = footprint->cells[other];
            if (theirs[-1] && (other != kind || kind == STORES))
                for (uintptr_t i = first; i <= last; i++) have_met |= (theirs[i] != 0) & (theirs[i] != program);
        }
        if (have_met) notes[0] = 1;
        return;
    }
    footprint->bytes = 1;  // the list's end says that some access was in no tensor
}

// The list's end adds up the FLOP of each tl.dot.
INLINE void count_flops(Footprint *footprint, uint64_t flops) {
    while (footprint && footprint->start) footprint++;
    if (footprint) __atomic_fetch_add(&footprint->shift, flops, __ATOMIC_RELAXED);
}

INLINE int holds(Run run, const void *address) {
    return address && (uintptr_t)address - (uintptr_t)run.start < run.count * run.element_bytes;
}

INLINE int is_inside(const Argument *tensors, int n_tensors, Run run) {
    // With no tensors to compare with, only the first page is sure to be wrong: a null pointer leads there.
    if (!tensors && (uintptr_t)run.start >= 4096) return 1;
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

// All programs of a launch share its stopwatch, and the first one resets it. It counts only the seconds
// in which some program looked at it, so a process that was suspended is not late.
typedef struct {
    int64_t limit_s, unused;  // a limit of 0 is none. Each line of this struct is one `Argument`.
    int64_t last_look, seconds;
} Stopwatch;

#define START_STOPWATCH(arguments)                                                \
    unsigned steps = program_id[0] + program_id[1] + program_id[2];               \
    if (!(program_id[0] | program_id[1] | program_id[2]))                         \
        __atomic_store_n(&((Stopwatch *)(arguments))->seconds, 0, __ATOMIC_RELAXED)

// A look at the clock can cost as much as a step of a loop, so only one step in 64 takes one.
#define CHECK_TIME(place, arguments)                                              \
    if (!LIKELY(++steps % 64 != 0) && is_late((Stopwatch *)(arguments)))          \
        return too_slow(place, (arguments)->integer, program_id, grid)

INLINE int is_late(Stopwatch *watch) {
    if (!watch->limit_s) return 0;
    int64_t now = time(NULL), last = __atomic_load_n(&watch->last_look, __ATOMIC_RELAXED);
    if (now <= last || !__sync_bool_compare_and_swap(&watch->last_look, last, now)) return 0;
    return __sync_fetch_and_add(&watch->seconds, 1) > watch->limit_s;
}

static __attribute__((cold, noinline, unused)) const char *too_slow(
    const char *place, long limit_s, const int *id, const int *grid) {
    size_t room = strlen(place) + 200;
    char *text = malloc(room);
    if (!text) return place;
    snprintf(text, room, "%s: the kernel is still running after %ld s, in program (%d, %d, %d) of (%d, %d, %d)",
             place, limit_s, id[0], id[1], id[2], grid[0], grid[1], grid[2]);
    return text;
}
