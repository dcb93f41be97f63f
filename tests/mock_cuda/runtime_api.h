// The runtime's functions, cuda*, which torch calls.

// Errors and devices

extern "C" cudaError_t cudaGetLastError() { return cudaError_t(std::exchange(last_error, 0)); }
extern "C" cudaError_t cudaPeekAtLastError() { return cudaError_t(last_error); }
extern "C" const char *cudaGetErrorString(cudaError_t error) { return error_text(error); }
extern "C" const char *cudaGetErrorName(cudaError_t error) { return error == cudaErrorIllegalAddress ? "cudaErrorIllegalAddress" : "cudaError"; }
RUNTIME(cudaDriverGetVersion, NOTHING, (int *version), *version = VERSION)
RUNTIME(cudaRuntimeGetVersion, NOTHING, (int *version), *version = VERSION)
RUNTIME(cudaGetDeviceCount, DRIVER, (int *count), *count = n_devices)
RUNTIME(cudaGetDevice, DRIVER, (int *device), *device = current_device)
RUNTIME(cudaSetDevice, DRIVER, (int device),
    describe(to_string(device));
    TRY(check_device(device));
    is_bound = g.has_context[current_device = device] = true)
RUNTIME(cudaDeviceGetAttribute, DRIVER, (int *value, cudaDeviceAttr which, int device), return attribute(value, which, device))
RUNTIME(cudaDeviceCanAccessPeer, DRIVER, (int *can, int device, int peer),
    TRY(check_device(device));
    TRY(check_device(peer));
    *can = has_peer_access && device != peer)
RUNTIME(cudaDeviceEnablePeerAccess, CONTEXT, (int peer, unsigned),
    TRY(check_device(peer));
    if (!has_peer_access || peer == current_device) return cudaErrorPeerAccessUnsupported;
    if (!g.peers.insert({current_device, peer}).second) return cudaErrorPeerAccessAlreadyEnabled)
RUNTIME(cudaDeviceGetStreamPriorityRange, CONTEXT, (int *least, int *greatest), *least = 0, *greatest = -5)
RUNTIME(cudaGetDeviceProperties, DRIVER, (cudaDeviceProp *p, int device),
    TRY(check_device(device));
    *p = {};
    strcpy(p->name, card.name);
    p->major = card.sm / 10, p->minor = card.sm % 10, p->totalGlobalMem = capacity, p->l2CacheSize = 50 << 20;
    p->multiProcessorCount = card.multiprocessors, p->maxThreadsPerMultiProcessor = card.threads_per_multiprocessor;
    p->sharedMemPerBlock = DEFAULT_SHARED, p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = card.shared_limit;
    p->warpSize = 32, p->regsPerBlock = p->regsPerMultiprocessor = 65536, p->unifiedAddressing = 1;
    p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024, p->maxThreadsDim[2] = 64;
    p->maxGridSize[0] = INT32_MAX, p->maxGridSize[1] = p->maxGridSize[2] = 65535)
RUNTIME(cudaDeviceSynchronize, CONTEXT, (),
    for (Stream *stream : g.capturing)
        if (stream->device == current_device) return spoil(stream);
    return finish_device(current_device))
RUNTIME(cudaGetDriverEntryPointByVersion, NOTHING,
    (const char *name, void **function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult *status),
    *function = entry_point(name);
    if (status) *status = cudaDriverEntryPointSuccess)
RUNTIME(cudaGetDriverEntryPoint, NOTHING,
    (const char *name, void **function, unsigned long long, cudaDriverEntryPointQueryResult *status),
    *function = entry_point(name);
    if (status) *status = cudaDriverEntryPointSuccess)

// Memory

RUNTIME(cudaMalloc, CONTEXT, (void **address, size_t bytes), return allocate(address, bytes, current_device))
RUNTIME(cudaHostAlloc, CONTEXT, (void **address, size_t bytes, unsigned), return allocate(address, bytes, PINNED))
RUNTIME(cudaFree, CONTEXT, (void *address), return release(address, false))
RUNTIME(cudaFreeHost, CONTEXT, (void *address), return release(address, true))
RUNTIME(cudaMemGetInfo, CONTEXT, (size_t *free, size_t *total), *free = capacity - g.used[current_device], *total = capacity)
RUNTIME(cudaPointerGetAttributes, CONTEXT, (cudaPointerAttributes *result, const void *address),
    *result = {cudaMemoryTypeUnregistered, cudaInvalidDeviceId, nullptr, const_cast<void *>(address)};
    if (auto found = find_allocation(address)) {
        bool is_pinned = found->second.device == PINNED;
        result->type = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        result->device = is_pinned ? current_device : found->second.device;
        result->devicePointer = result->hostPointer;
        if (!is_pinned) result->hostPointer = nullptr;
    })
RUNTIME(cudaMemcpyAsync, CONTEXT, (void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t handle),
    return copy(to, from, bytes, kind, handle))
RUNTIME(cudaMemcpyPeerAsync, CONTEXT, (void *to, int to_device, const void *from, int from_device, size_t bytes, cudaStream_t handle),
    return copy_peer(to, to_device, from, from_device, bytes, handle))
RUNTIME(cudaMemsetAsync, CONTEXT, (void *to, int value, size_t bytes, cudaStream_t handle),
    STREAM(handle);
    return submit(stream, {[=] { return memset(to, value, bytes), 0; }}))

// Streams

RUNTIME(cudaStreamCreateWithPriority, CONTEXT, (cudaStream_t *handle, unsigned flags, int priority),
    if (!(flags & cudaStreamNonBlocking)) note("a blocking stream was made: the mock does not order it with the default one");
    *handle = reinterpret_cast<cudaStream_t>(new_stream(flags, priority)))
RUNTIME(cudaStreamGetPriority, CONTEXT, (cudaStream_t handle, int *priority), STREAM(handle); *priority = stream->priority)
RUNTIME(cudaStreamSynchronize, CONTEXT, (cudaStream_t handle),
    STREAM(handle);
    TRY(refuse_to_wait_for(stream));
    return finish(stream))
RUNTIME(cudaStreamQuery, CONTEXT, (cudaStream_t handle),
    STREAM(handle);
    TRY(refuse_to_wait_for(stream));
    if (!stream->queue.empty()) return cudaErrorNotReady)
RUNTIME(cudaStreamWaitEvent, CONTEXT, (cudaStream_t handle, cudaEvent_t event_handle, unsigned flags),
    STREAM(handle);
    EVENT(event, event_handle);
    if (flags & cudaEventWaitExternal)
        return stream->capture ? submit(stream, {.follows = event, .needs_event = true}) : cudaErrorIllegalState;
    if (stream->capture && event->captured_in == stream->capture->id) return 0;
    if (event->captured_in) return note("a capture that spans streams is not modelled"), cudaErrorNotSupported;
    if (stream->capture && event->mark) return spoil(stream, cudaErrorStreamCaptureIsolation);
    return submit(stream, {.awaits = event->mark}))

// Events

RUNTIME(cudaEventCreateWithFlags, CONTEXT, (cudaEvent_t *handle, unsigned flags),
    if (flags & ~(cudaEventBlockingSync | cudaEventDisableTiming | cudaEventInterprocess)) return cudaErrorInvalidValue;
    static uintptr_t n_made;
    *handle = reinterpret_cast<cudaEvent_t>(16 * ++n_made);
    g.events[*handle] = make_shared<Event>(Event{current_device, flags}))
RUNTIME(cudaEventDestroy, CONTEXT, (cudaEvent_t handle), if (!g.events.erase(handle)) return cudaErrorInvalidResourceHandle)
RUNTIME(cudaEventRecord, CONTEXT, (cudaEvent_t event, cudaStream_t stream), return record(event, stream, 0))
RUNTIME(cudaEventRecordWithFlags, CONTEXT, (cudaEvent_t event, cudaStream_t stream, unsigned flags), return record(event, stream, flags))
RUNTIME(cudaEventQuery, CONTEXT, (cudaEvent_t handle),
    EVENT(event, handle);
    TRY(refuse_if_captured(*event));
    TRY(refuse_if_unsafe());
    if (event->mark && !event->mark->is_done) return cudaErrorNotReady)
RUNTIME(cudaEventSynchronize, CONTEXT, (cudaEvent_t handle),
    EVENT(event, handle);
    TRY(refuse_if_captured(*event));
    TRY(refuse_if_unsafe());
    wait_until([mark = event->mark] { return !mark || mark->is_done; });
    return g.fault)
RUNTIME(cudaEventElapsedTime, CONTEXT, (float *ms, cudaEvent_t first, cudaEvent_t second),
    EVENT(start, first);
    EVENT(end, second);
    for (auto &event : {start, end}) {
        TRY(refuse_if_captured(*event));
        if (!event->mark || event->flags & cudaEventDisableTiming || event->device != start->device) return cudaErrorInvalidResourceHandle;
    }
    if (!start->mark->is_done || !end->mark->is_done) return cudaErrorNotReady;
    *ms = (end->mark->time - start->mark->time) / 1e6)

// Graphs

RUNTIME(cudaThreadExchangeStreamCaptureMode, DRIVER, (cudaStreamCaptureMode *mode), std::swap(*mode, thread_mode))
RUNTIME(cudaStreamIsCapturing, CONTEXT, (cudaStream_t handle, cudaStreamCaptureStatus *status), STREAM(handle); *status = status_of(stream))
RUNTIME(cudaStreamGetCaptureInfo, CONTEXT,
    (cudaStream_t handle, cudaStreamCaptureStatus *status, unsigned long long *id, cudaGraph_t *graph,
     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *n_nodes),
    STREAM(handle);
    *status = status_of(stream);
    if (id) *id = stream->capture ? stream->capture->id : 0;
    if (graph) *graph = reinterpret_cast<cudaGraph_t>(stream->capture ? stream->capture->graph : nullptr);
    if (nodes) *nodes = nullptr;
    if (edges) *edges = nullptr;
    if (n_nodes) *n_nodes = 0)
RUNTIME(cudaStreamBeginCapture, CONTEXT, (cudaStream_t handle, cudaStreamCaptureMode mode),
    STREAM(handle);
    if (stream == g.default_stream[stream->device]) return cudaErrorStreamCaptureUnsupported;
    if (!g.capturing.insert(stream).second) return cudaErrorIllegalState;
    stream->capture.reset(new Capture{++g.n_captures, mode, gettid(), new Graph{stream->device}}))
RUNTIME(cudaStreamEndCapture, CONTEXT, (cudaStream_t handle, cudaGraph_t *graph),
    STREAM(handle);
    if (!stream->capture) return cudaErrorIllegalState;
    if (stream->capture->mode != cudaStreamCaptureModeRelaxed && stream->capture->thread != gettid())
        return cudaErrorStreamCaptureWrongThread;
    auto capture = std::move(stream->capture);
    g.capturing.erase(stream);
    *graph = nullptr;
    if (capture->is_spoiled) return delete capture->graph, cudaErrorStreamCaptureInvalidated;
    g.graphs.insert(*graph = reinterpret_cast<cudaGraph_t>(capture->graph)))
RUNTIME(cudaGraphGetNodes, CONTEXT, (cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *n_nodes),
    if (!g.graphs.count(graph) || nodes) return nodes ? cudaErrorNotSupported : cudaErrorInvalidValue;
    *n_nodes = reinterpret_cast<Graph *>(graph)->nodes.size())
RUNTIME(cudaGraphInstantiate, CONTEXT, (cudaGraphExec_t *copy, cudaGraph_t graph, unsigned long long), return copy_graph(graph, (void **)copy))
RUNTIME(cudaGraphInstantiateWithFlags, CONTEXT, (cudaGraphExec_t *copy, cudaGraph_t graph, unsigned long long), return copy_graph(graph, (void **)copy))
RUNTIME(cudaGraphDestroy, CONTEXT, (cudaGraph_t graph), return destroy_graph(graph))
RUNTIME(cudaGraphExecDestroy, CONTEXT, (cudaGraphExec_t graph), TRY(refuse_if_unsafe()); return destroy_graph(graph))
RUNTIME(cudaGraphLaunch, CONTEXT, (cudaGraphExec_t graph, cudaStream_t handle),
    STREAM(handle);
    if (!g.graphs.count(graph)) return cudaErrorInvalidValue;
    if (stream->capture) return spoil(stream);
    vector<Command> nodes = reinterpret_cast<Graph *>(graph)->nodes;
    describe(to_string(nodes.size()) + " nodes");
    for (Command &node : nodes) {
        if (node.needs_event && node.records.expired() && node.follows.expired()) return cudaErrorInvalidValue;
        if (auto event = node.records.lock()) node.sets = event->mark = make_shared<Mark>();
        if (auto event = node.follows.lock()) node.awaits = event->mark;
    }
    for (Command &node : nodes) push(stream, std::move(node)))

// What nvcc's host code calls, for torch's own kernels

extern "C" void **__cudaRegisterFatBinary(void *) { return new void *; }
extern "C" void __cudaRegisterFatBinaryEnd(void **) {}
extern "C" void __cudaUnregisterFatBinary(void **) {}
extern "C" void __cudaRegisterVar(void **, ...) {}
extern "C" void __cudaRegisterFunction(void **, const char *stub, char *, const char *name, ...) {
    std::lock_guard lock(g.lock);
    g.torch_kernels[stub] = name;
}
extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    return pushed = {grid, block, shared, stream}, 0;
}
extern "C" int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    return *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream, 0;
}
extern "C" int __cudaGetKernel(const void **kernel, const void *stub) { return *kernel = stub, 0; }
RUNTIME(cudaFuncSetAttribute, CONTEXT, (const void *, cudaFuncAttribute, int), )
RUNTIME(cudaFuncGetAttributes, CONTEXT, (cudaFuncAttributes *result, const void *),
    *result = {};
    result->maxThreadsPerBlock = 1024, result->ptxVersion = result->binaryVersion = card.sm)
RUNTIME(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, CONTEXT, (int *n, const void *, int, size_t, unsigned), *n = 1)
RUNTIME(__cudaLaunchKernel, CONTEXT, (const void *stub, dim3, dim3, void **values, size_t, cudaStream_t handle), return launch_torch(stub, values, handle))
RUNTIME(cudaLaunchKernel, CONTEXT, (const void *stub, dim3, dim3, void **values, size_t, cudaStream_t handle), return launch_torch(stub, values, handle))
RUNTIME(cudaLaunchKernelExC, CONTEXT, (const cudaLaunchConfig_t *config, const void *stub, void **values), return launch_torch(stub, values, config->stream))
