// Device, pinned and pageable memory, and the copies between them.

std::pair<const uintptr_t, Allocation> *find_allocation(const void *address) {
    auto after = g.allocations.upper_bound(uintptr_t(address));
    if (after == g.allocations.begin()) return nullptr;
    auto &found = *--after;
    return uintptr_t(address) - found.first < found.second.bytes ? &found : nullptr;
}

size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

// New memory reads as NaN, and a page that faults follows it.
int allocate(void **address, size_t bytes, int device) {
    TRY(refuse_if_unsafe());
    describe(to_string(bytes));
    *address = nullptr;
    if (!bytes) return 0;
    if (bytes > capacity - (device == PINNED ? 0 : g.used[device])) return cudaErrorMemoryAllocation;
    void *start = mmap(nullptr, whole_pages(bytes) + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start, bytes, PROT_READ | PROT_WRITE)) return cudaErrorMemoryAllocation;
    g.allocations[uintptr_t(*address = memset(start, 0xFF, bytes))] = {bytes, device};
    if (device != PINNED) g.used[device] += bytes;
    return 0;
}

int release(void *address, bool is_pinned) {
    TRY(refuse_if_unsafe());
    if (!address) return 0;
    if (!g.allocations.count(uintptr_t(address))) return cudaErrorInvalidValue;
    auto [bytes, device] = g.allocations[uintptr_t(address)];
    if (is_pinned != (device == PINNED)) return cudaErrorInvalidValue;
    TRY(finish_device(is_pinned ? current_device : device));
    g.allocations.erase(uintptr_t(address));
    if (!is_pinned) g.used[device] -= bytes;
    munmap(address, whole_pages(bytes) + PAGE);
    return 0;
}

enum Place { PAGEABLE, HOST, DEVICE };

int place_of(const void *address, size_t bytes, Place &place) {
    auto found = find_allocation(address);
    place = !found ? PAGEABLE : found->second.device == PINNED ? HOST : DEVICE;
    return found && uintptr_t(address) + bytes > found->first + found->second.bytes ? cudaErrorInvalidValue : 0;
}

int device_of(const void *address) {
    auto found = find_allocation(address);
    return found ? found->second.device : PINNED;
}

int copy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, void *handle) {
    STREAM(handle);
    Place target, source;
    TRY(place_of(to, bytes, target));
    TRY(place_of(from, bytes, source));
    const string names[] = {"pageable", "pinned", "device"};
    describe(names[source] + ">" + names[target] + " " + to_string(bytes));
    if (source == DEVICE && target == DEVICE && device_of(from) != device_of(to))
        describe("gpu-" + to_string(device_of(from)) + ">gpu-" + to_string(device_of(to)));
    bool must_come_from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
    bool must_go_to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
    if ((must_come_from_device && source == PAGEABLE) || (must_go_to_device && target == PAGEABLE)) return cudaErrorInvalidValue;
    if (source == PAGEABLE && target == DEVICE && bytes <= LARGEST_STAGED_COPY && !stream->capture) {
        string staged(static_cast<const char *>(from), bytes);
        return submit(stream, {[=] { return memcpy(to, staged.data(), bytes), 0; }});
    }
    TRY(submit(stream, {[=] { return memmove(to, from, bytes), 0; }}));
    bool blocks = source == PAGEABLE || target == PAGEABLE || (source == HOST && target == HOST);
    return blocks && !stream->capture ? finish(stream) : 0;
}

// Between two GPUs. It needs no peer access: without that, CUDA takes the bytes through the host.
int copy_peer(void *to, int to_device, const void *from, int from_device, size_t bytes, void *handle) {
    if (device_of(to) != to_device || device_of(from) != from_device) return cudaErrorInvalidValue;
    return copy(to, from, bytes, cudaMemcpyDeviceToDevice, handle);
}
