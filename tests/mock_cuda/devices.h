// What a GPU says about itself.

int check_device(int device) { return device >= 0 && device < n_devices ? 0 : cudaErrorInvalidDevice; }
CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(&g.has_context[device]); }

int attribute(int *value, int which, int device) {
    TRY(check_device(device));
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: *value = card.sm / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = card.sm % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = card.multiprocessors; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = card.threads_per_multiprocessor; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = DEFAULT_SHARED; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = card.shared_limit; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = card.shared_limit + (card.sm >= 80 ? 1024 : 0); break;
    case cudaDevAttrMaxThreadsPerBlock: *value = 1024; break;
    case cudaDevAttrMaxRegistersPerBlock: *value = 65536; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrClockRate: case cudaDevAttrMemoryClockRate: *value = CYCLES_PER_NS * 1e6; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = 5120; break;
    case cudaDevAttrUnifiedAddressing: *value = 1; break;
    default: *value = 0;
    }
    return 0;
}

int unsupported() { return note("a driver function that the mock lacks was called"), CUDA_ERROR_NOT_SUPPORTED; }

void *entry_point(const string &name) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), *found = dlsym(self, (name + "_v2").c_str());
    if (!found) found = dlsym(self, name.c_str());
    return found ? found : reinterpret_cast<void *>(unsupported);
}
