// The two commands that are not kernels. To a stream they look like any other: a grid of one program.
// This file is compiled after stream.c, as one unit with it.

typedef struct {
    void *to;
    const void *from;
    uint64_t bytes;
} Copy;

// The source is read now, when the copy runs, and not when it was enqueued.
const char *copy_program(const Copy *copy, const int *program_id, const int *grid) {
    memcpy(copy->to, copy->from, copy->bytes);
    return NULL;
}

typedef struct {
    Stream *stream;
    uint64_t count;
} Event;

// One stream waits for another by running a command that lasts until the other's event.
const char *wait_program(const Event *event, const int *program_id, const int *grid) {
    stream_wait(event->stream, event->count);
    uint64_t faulty;
    const char *fault = stream_fault(event->stream, &faulty);
    return fault && faulty < event->count ? fault : NULL;  // what was waited for will never be there
}
