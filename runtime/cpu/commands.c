// The two commands that are not kernels. To a stream they look like any other: a grid of one program.
// This file is compiled after stream.c, as one unit with it.

// The source is read now, when the copy runs, and not when it was enqueued.
static const char *copy_program(const void *args, const int *program_id, const int *grid) {
    const uint64_t *copy = args;
    memcpy((void *)copy[0], (const void *)copy[1], copy[2]);
    return NULL;
}

// One stream waits for another by running a command that lasts until the other's event.
static const char *wait_program(const void *args, const int *program_id, const int *grid) {
    const uint64_t *event = args;
    Stream *other = (Stream *)event[0];
    uint64_t count = event[1], faulty;
    stream_wait(other, count);
    const char *fault = stream_fault(other, &faulty);
    return fault && faulty < count ? fault : NULL;  // what was waited for will never be there
}

static void enqueue_program(Stream *s, Program *program, uint64_t a, uint64_t b, uint64_t c) {
    uint64_t *args = free_slot(s)->args;
    args[0] = a, args[1] = b, args[2] = c;
    stream_enqueue(s, &(Command){program, args, {1, 1, 1}}, 1);
}

// Returns when the kernel has run, with its fault if it had one. The emulator's streams use this.
const char *stream_run(Stream *s, const Command *kernel) {
    stream_enqueue(s, kernel, 1);
    stream_wait(s, s->submitted);
    return s->fault;
}

// As cudaMemcpyAsync.
void stream_copy_async(Stream *s, void *to, const void *from, uint64_t bytes) {
    enqueue_program(s, copy_program, (uint64_t)to, (uint64_t)from, bytes);
}

// As cudaStreamWaitEvent.
void stream_wait_event(Stream *s, Stream *other, uint64_t count) {
    enqueue_program(s, wait_program, (uint64_t)other, count, 0);
}
