// What every call goes through: the lock, the need for a context, the error that stays, and the log.

const char *error_text(int error) {
    switch (error) {
    case 0: return "no error";
    case 1: return "invalid argument";
    case 2: return "out of memory";
    case 3: return "initialization error";
    case 100: return "no CUDA-capable device is detected";
    case 101: return "invalid device ordinal";
    case 201: return "invalid device context";
    case 209: return "no kernel image is available for execution on the device";
    case 400: return "invalid resource handle";
    case 401: return "the operation cannot be performed in the present state";
    case 600: return "device not ready";
    case 217: return "peer access is not supported between these two devices";
    case 700: return "an illegal memory access was encountered";
    case 704: return "peer access is already enabled";
    case 710: return "device-side assert triggered";
    case 716: return "misaligned address";
    case 801: return "operation not supported";
    case 900: return "operation not permitted when stream is capturing";
    case 901: return "operation failed due to a previous error during capture";
    case 905: return "dependency created on uncaptured work in another stream";
    case 907: return "operation not permitted on an event last recorded in a capturing stream";
    case 908: return "attempt to terminate a thread-local capture sequence from another thread";
    default: return "unknown error";
    }
}

// What a call needs before its body runs. After a fault, all that need a context fail.
enum Needs { NOTHING, DRIVER, CONTEXT };

int prepare(Needs needs, bool is_runtime) {
    if (needs == NOTHING) return 0;
    if (g.is_forked) return cudaErrorInitializationError;
    if (!n_devices) return cudaErrorNoDevice;
    if (is_runtime) g.is_started = true;
    if (!g.is_started) return cudaErrorInitializationError;
    if (needs == DRIVER) return 0;
    if (is_runtime) is_bound = g.has_context[current_device] = true;
    return is_bound ? g.fault : CUDA_ERROR_INVALID_CONTEXT;
}

template <class Body> int call(const char *name, Needs needs, bool is_runtime, Body body) {
    std::unique_lock lock(g.lock);
    held = &lock;
    detail[0] = 0;
    int error = prepare(needs, is_runtime);
    if (!error) error = body();
    if (error && error != cudaErrorNotReady) {
        if (is_runtime) last_error = error;
        note(string(name) + " failed: " + error_text(error));
    }
    if (getenv("MOCK_CUDA_LOG"))
        append("MOCK_CUDA_LOG", (gettid() == getpid() ? "main " : "other ") + string(name) + detail + (error ? " -> " + to_string(error) : ""));
    return error;
}

void describe(const string &text) { strncat(detail, (" " + text).c_str(), sizeof detail - strlen(detail) - 1); }

__attribute__((constructor)) void watch_forks() {
    pthread_atfork([] { g.lock.lock(); }, [] { g.lock.unlock(); }, [] { g.is_forked = g.is_started, g.lock.unlock(); });
}
