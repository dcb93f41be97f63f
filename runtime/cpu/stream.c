// A stream, whole: a ring of commands that the host fills and worker threads drain.
//
// Commands run one at a time, in order. All workers share the current command, as a GPU's
// multiprocessors share a kernel: each claims some programs of its grid. There are two counters.
// Enqueueing raises `submitted` and returns. Finishing a command raises `completed`. To synchronize is
// only to sleep until the second has caught up with the first.
//
// The workers are C threads: Python's would need the GIL, and would take turns with the host.

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    RING_SIZE = 1024,          // about what CUDA queues before a launch blocks
    LOG_SIZE = 65536,          // timestamps kept for the host to read
    SPIN_NS = 200 * 1000,      // an idle worker looks for work this long before it sleeps
    BRIEFLY_NS = 100000000,    // a tenth of a second
    STACK_BYTES = 64 << 20,    // a kernel's tiles live on the stack
};

// One program of a kernel. It returns NULL, or a message if it faulted.
typedef const char *Program(const void *args, const int *program_id, const int *grid);

typedef struct {
    Program *program;
    const void *args;
    int grid[3];
} Command;

// Every program ever enqueued has a ticket, counted from 0. A command owns those in [first, end).
typedef struct {
    Command command;
    _Atomic uint64_t first, end;
    uint64_t args[3];  // of a copy or a wait; a kernel brings its own
} Slot;

typedef struct {
    Slot ring[RING_SIZE];
    int64_t starts[LOG_SIZE], ends[LOG_SIZE];

    // Commands, and tickets. What the host writes has a cache line apart from what the workers write.
    _Alignas(64) _Atomic uint64_t submitted;
    uint64_t issued;
    _Alignas(64) _Atomic uint64_t completed, claimed, done;

    _Alignas(64) pthread_mutex_t lock;  // only for going to sleep and waking up
    pthread_cond_t has_work, has_progressed;
    _Atomic int sleeping_workers;
    _Atomic uint64_t awaited;   // the least `completed` that anybody is waiting for
    _Atomic bool closing;

    _Atomic(const char *) fault;
    _Atomic uint64_t faulty_command;

    int n_workers;
    pthread_t workers[];
} Stream;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);  // the host's clock, so one timeline holds both sides
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void wake(Stream *s, pthread_cond_t *sleepers) {
    pthread_mutex_lock(&s->lock);
    pthread_cond_broadcast(sleepers);
    pthread_mutex_unlock(&s->lock);
}

// The host's side

// Sleep until the first `count` commands are complete, or a little time has passed. Says whether they are.
// An event is nothing but such a count. Python calls this in a loop, and so can answer ctrl+c in between.
bool stream_wait_briefly(Stream *s, uint64_t count) {
    if (s->completed >= count) return true;
    int64_t until = now() + BRIEFLY_NS;
    struct timespec deadline = {until / 1000000000, until % 1000000000};
    pthread_mutex_lock(&s->lock);
    do {
        if (count < s->awaited) s->awaited = count;
    } while (s->completed < count && !pthread_cond_timedwait(&s->has_progressed, &s->lock, &deadline));
    pthread_mutex_unlock(&s->lock);
    return s->completed >= count;
}

void stream_wait(Stream *s, uint64_t count) {
    while (!stream_wait_briefly(s, count)) continue;
}

static Slot *free_slot(Stream *s) {
    if (s->submitted >= RING_SIZE) stream_wait(s, s->submitted - RING_SIZE + 1);
    return &s->ring[s->submitted % RING_SIZE];
}

// Queue commands and return, without running any. Only a full ring makes this wait.
void stream_enqueue(Stream *s, const Command *commands, int count) {
    for (const Command *command = commands; command < commands + count; command++) {
        Slot *slot = free_slot(s);
        slot->command = *command;
        atomic_store_explicit(&slot->first, s->issued, memory_order_release);
        s->issued += (uint64_t)command->grid[0] * command->grid[1] * command->grid[2];
        atomic_store_explicit(&slot->end, s->issued, memory_order_release);
        uint64_t number = s->submitted++;  // from here on, the workers can see it
        if (s->sleeping_workers && number == s->completed) wake(s, &s->has_work);
    }
}

const int stream_capacity = RING_SIZE;
uint64_t stream_submitted(Stream *s) { return s->submitted; }
uint64_t stream_completed(Stream *s) { return s->completed; }

void stream_times(Stream *s, uint64_t first, int count, int64_t *starts_and_ends) {
    for (int i = 0; i < count; i++) {
        starts_and_ends[2 * i] = s->starts[(first + i) % LOG_SIZE];
        starts_and_ends[2 * i + 1] = s->ends[(first + i) % LOG_SIZE];
    }
}

const char *stream_fault(Stream *s, uint64_t *command) {
    const char *fault = s->fault;
    if (fault) *command = s->faulty_command;
    return fault;
}

// The device's side

static bool has_unclaimed_programs(Stream *s) {
    uint64_t current = s->completed;
    return current < s->submitted && s->claimed < s->ring[current % RING_SIZE].end;
}

static void idle(Stream *s) {
    for (int64_t until = now() + SPIN_NS; now() < until; sched_yield())
        if (has_unclaimed_programs(s)) return;
    pthread_mutex_lock(&s->lock);
    s->sleeping_workers++;
    while (!has_unclaimed_programs(s) && !s->closing) pthread_cond_wait(&s->has_work, &s->lock);
    s->sleeping_workers--;
    pthread_mutex_unlock(&s->lock);
}

static void run_programs(Stream *s, uint64_t current, uint64_t from, uint64_t count) {
    const Command *command = &s->ring[current % RING_SIZE].command;
    const int *grid = command->grid;
    int id[3] = {from % grid[0], from / grid[0] % grid[1], from / grid[0] / grid[1]};
    while (count-- && !s->fault) {  // after a fault the stream is dead, as a CUDA context is
        const char *fault = command->program(command->args, id, grid);
        if (fault) s->faulty_command = current, s->fault = fault;
        if (++id[0] == grid[0]) id[0] = 0, id[1]++;
        if (id[1] == grid[1]) id[1] = 0, id[2]++;
    }
}

static void run_programs_guarded(Stream *s, uint64_t current, uint64_t from, uint64_t count) {
    sigjmp_buf here;
    way_out = &here;  // see faults.c
    if (!sigsetjmp(here, 0)) run_programs(s, current, from, count);
    else s->faulty_command = current, s->fault = "an illegal address";
    way_out = NULL;
}

static void complete(Stream *s, uint64_t current) {
    s->ends[current % LOG_SIZE] = now();
    s->completed = current + 1;  // this is what lets the next command start
    if (current + 1 >= s->awaited) {
        pthread_mutex_lock(&s->lock);
        s->awaited = UINT64_MAX;
        pthread_mutex_unlock(&s->lock);
        pthread_cond_broadcast(&s->has_progressed);
    }
    if (s->sleeping_workers && current + 1 < s->submitted) wake(s, &s->has_work);
}

static void *work(void *stream) {
    Stream *s = stream;
    // A GPU takes no core from the host. A batch thread at least never pushes the host off its own.
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});

    while (!s->closing) {
        uint64_t current = s->completed, ticket = s->claimed;
        bool is_queued = current < s->submitted;
        uint64_t first = s->ring[current % RING_SIZE].first, end = s->ring[current % RING_SIZE].end;
        if (current != s->completed) continue;  // the slot may have been refilled as we read it
        if (!is_queued || ticket >= end) {
            idle(s);
            continue;
        }

        // Large shares first, then smaller ones, so that the workers finish together.
        uint64_t share = 1 + (end - ticket - 1) / (2 * s->n_workers);
        int64_t start = ticket == first ? now() : 0;
        if (!atomic_compare_exchange_strong(&s->claimed, &ticket, ticket + share)) continue;
        if (start) s->starts[current % LOG_SIZE] = start;

        run_programs_guarded(s, current, ticket - first, share);
        if (atomic_fetch_add(&s->done, share) + share == end) complete(s, current);
    }
    return NULL;
}

// Opening and closing

// The programs that have not started are skipped, as after a fault. One that is running cannot be stopped.
void stream_abandon(Stream *s) {
    if (!s->fault) s->faulty_command = s->completed, s->fault = "the end of the process";
}

void stream_close(Stream *s) {
    stream_wait(s, s->submitted);
    s->closing = true;
    wake(s, &s->has_work);
    for (int i = 0; i < s->n_workers; i++) pthread_join(s->workers[i], NULL);
    free(s);
}

Stream *stream_open(int n_workers) {
    Stream *s;
    if (posix_memalign((void **)&s, 64, sizeof(Stream) + n_workers * sizeof(pthread_t))) return NULL;
    memset(s, 0, sizeof(Stream));
    pthread_mutex_init(&s->lock, NULL);
    pthread_cond_init(&s->has_work, NULL);
    pthread_condattr_t on_our_clock;
    pthread_condattr_init(&on_our_clock);
    pthread_condattr_setclock(&on_our_clock, CLOCK_MONOTONIC);
    pthread_cond_init(&s->has_progressed, &on_our_clock);
    s->awaited = UINT64_MAX;

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (s->n_workers < n_workers && !pthread_create(&s->workers[s->n_workers], &attributes, work, s))
        s->n_workers++;
    pthread_attr_destroy(&attributes);
    if (s->n_workers == n_workers) return s;
    stream_close(s);
    return NULL;
}
