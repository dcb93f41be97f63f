// What a capture forbids, and the graph that it leaves.

int spoil(Stream *stream, int error = cudaErrorStreamCaptureUnsupported) {
    stream->capture->is_spoiled = true;
    return error;
}

// The rule for "potentially unsafe" calls, as cudaThreadExchangeStreamCaptureMode documents it.
int refuse_if_unsafe() {
    if (thread_mode == cudaStreamCaptureModeRelaxed) return 0;
    for (Stream *stream : g.capturing) {
        auto mode = stream->capture->mode;
        bool is_mine = stream->capture->thread == gettid() && mode != cudaStreamCaptureModeRelaxed;
        if (is_mine || (mode == cudaStreamCaptureModeGlobal && thread_mode == mode)) return spoil(stream);
    }
    return 0;
}

int refuse_to_wait_for(Stream *stream) { return stream->capture ? spoil(stream) : refuse_if_unsafe(); }

cudaStreamCaptureStatus status_of(Stream *stream) {
    if (!stream->capture) return cudaStreamCaptureStatusNone;
    return stream->capture->is_spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

int copy_graph(void *graph, void **copy) {
    if (!g.graphs.count(graph)) return cudaErrorInvalidValue;
    g.graphs.insert(*copy = new Graph(*static_cast<Graph *>(graph)));
    return 0;
}

int destroy_graph(void *graph) {
    if (!g.graphs.erase(graph)) return cudaErrorInvalidValue;
    delete static_cast<Graph *>(graph);
    return 0;
}
