// A kernel that touches unmapped memory would kill the process. A GPU survives that, and reports it at
// the next wait. So a worker that gets the signal jumps out of the kernel, back into stream.c.
// This file is compiled before stream.c, as one unit with it.

#define _GNU_SOURCE
#include <setjmp.h>
#include <signal.h>
#include <stddef.h>

static _Thread_local sigjmp_buf *way_out;  // set only while this thread runs kernels
static struct sigaction earlier_segv, earlier_bus;

static void on_illegal_access(int signal) {
    if (way_out) siglongjmp(*way_out, 1);
    sigaction(signal, signal == SIGBUS ? &earlier_bus : &earlier_segv, NULL);  // not ours: pass it on
    raise(signal);
}

__attribute__((constructor)) static void catch_illegal_accesses(void) {
    struct sigaction action = {.sa_handler = on_illegal_access, .sa_flags = SA_NODEFER | SA_ONSTACK};
    sigaction(SIGSEGV, &action, &earlier_segv);
    sigaction(SIGBUS, &action, &earlier_bus);
}
