// Recording an event, also inside a capture.

int find_event(void *handle, shared_ptr<Event> &event) {
    if (!g.events.count(handle)) return cudaErrorInvalidResourceHandle;
    event = g.events[handle];
    return 0;
}
#define EVENT(name, handle) shared_ptr<Event> name; TRY(find_event(handle, name))

int refuse_if_captured(const Event &event) {
    if (!event.captured_in) return 0;
    for (Stream *stream : g.capturing)
        if (stream->capture->id == event.captured_in) return spoil(stream, cudaErrorCapturedEvent);
    return cudaErrorInvalidValue;
}

int record(void *event_handle, void *stream_handle, unsigned flags) {
    STREAM(stream_handle);
    EVENT(event, event_handle);
    if (event->device != stream->device) return cudaErrorInvalidResourceHandle;
    if (flags & cudaEventRecordExternal)
        return stream->capture ? submit(stream, {.records = event, .needs_event = true}) : cudaErrorIllegalState;
    event->captured_in = stream->capture ? stream->capture->id : 0;
    if (stream->capture) return 0;
    return submit(stream, {.sets = event->mark = make_shared<Mark>()});
}
