// A stream is a queue with a thread of its own.

thread_local sigjmp_buf *way_out __attribute__((tls_model("initial-exec")));
struct sigaction earlier_handler;

void on_segv(int signal) {
    if (way_out) siglongjmp(*way_out, 1);
    sigaction(signal, &earlier_handler, nullptr);
    raise(signal);
}

int run_guarded(const std::function<int()> &work) {
    sigjmp_buf here;
    way_out = &here;
    int error = sigsetjmp(here, 0) ? int(cudaErrorIllegalAddress) : work();
    way_out = nullptr;
    return error;
}

void *drain(void *argument) {
    Stream &stream = *static_cast<Stream *>(argument);
    for (std::unique_lock lock(g.lock);;) {
        stream.has_work.wait(lock, [&] { return !stream.queue.empty(); });
        Command &next = stream.queue.front();
        if (next.awaits) g.progress.wait(lock, [&] { return next.awaits->is_done; });
        if (next.work && !g.fault) {
            lock.unlock();
            int error = run_guarded(next.work);
            lock.lock();
            if (!g.fault) g.fault = error;
        }
        if (next.sets) *next.sets = {true, now()};
        stream.queue.pop_front();
        stream.n_finished++;
        g.progress.notify_all();
    }
}

void start_thread(Stream *stream) {
    static struct sigaction action{};
    if (!action.sa_handler) {
        action.sa_handler = on_segv, action.sa_flags = SA_NODEFER | SA_ONSTACK;
        sigaction(SIGSEGV, &action, &earlier_handler);
    }
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK);
    if (pthread_create(&thread, &attributes, drain, stream)) abort();
}

Stream *new_stream(unsigned flags, int priority) {
    return *g.streams.insert(new Stream{current_device, priority, int(g.streams.size()), flags}).first;
}

int find_stream(void *handle, Stream *&stream) {
    stream = static_cast<Stream *>(handle);
    if (uintptr_t(handle) <= uintptr_t(cudaStreamPerThread)) {
        Stream *&fallback = g.default_stream[current_device];
        stream = fallback = fallback ? fallback : new_stream(0, 0);
        describe("default-stream");
        return 0;
    }
    if (!g.streams.count(stream)) return cudaErrorInvalidResourceHandle;
    describe("stream-" + to_string(stream->number));
    return 0;
}
#define STREAM(handle) Stream *stream; TRY(find_stream(handle, stream))

void push(Stream *stream, Command command) {
    if (!stream->n_submitted++) start_thread(stream);
    stream->queue.push_back(std::move(command));
    stream->has_work.notify_one();
}

int submit(Stream *stream, Command command) {
    if (stream->capture) {
        if (stream->capture->is_spoiled) return cudaErrorStreamCaptureInvalidated;
        stream->capture->graph->nodes.push_back(std::move(command));
        return 0;
    }
    wait_until([&] { return stream->queue.size() < QUEUE_DEPTH; });
    push(stream, std::move(command));
    return 0;
}

int finish(Stream *stream) {
    wait_until([&, n = stream->n_submitted] { return stream->n_finished >= n; });
    return g.fault;
}

int finish_device(int device) {
    for (Stream *stream : std::set(g.streams))
        if (stream->device == device) finish(stream);
    return g.fault;
}
