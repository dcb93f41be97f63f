// The driver's functions, cu*, which Triton calls.

extern "C" CUresult cuGetErrorString(CUresult error, const char **text) { return *text = error_text(error), CUDA_SUCCESS; }
DRIVER_API(cuInit, NOTHING, (unsigned), return prepare(DRIVER, true))
DRIVER_API(cuLogsRegisterCallback, NOTHING, (CUlogsCallback, void *, CUlogsCallbackHandle *handle), if (handle) *handle = nullptr)
DRIVER_API(cuLogsUnregisterCallback, NOTHING, (CUlogsCallbackHandle), )
DRIVER_API(cuDriverGetVersion, NOTHING, (int *version), *version = VERSION)
DRIVER_API(cuDeviceGetCount, DRIVER, (int *count), *count = n_devices)
DRIVER_API(cuDeviceGet, DRIVER, (CUdevice *device, int index), return check_device(*device = index))
DRIVER_API(cuDeviceGetAttribute, DRIVER, (int *value, CUdevice_attribute which, CUdevice device), return attribute(value, which, device))
DRIVER_API(cuDevicePrimaryCtxGetState, DRIVER, (CUdevice device, unsigned *flags, int *is_active),
    TRY(check_device(device));
    *flags = 0, *is_active = g.has_context[device])
DRIVER_API(cuDevicePrimaryCtxRetain, DRIVER, (CUcontext *context, CUdevice device),
    TRY(check_device(device));
    *context = context_of(device), g.has_context[device] = true)
DRIVER_API(cuCtxGetCurrent, DRIVER, (CUcontext *context), *context = is_bound ? context_of(current_device) : nullptr)
DRIVER_API(cuCtxSetCurrent, DRIVER, (CUcontext context),
    if ((is_bound = context)) current_device = reinterpret_cast<bool *>(context) - g.has_context)
DRIVER_API(cuCtxGetDevice, CONTEXT, (CUdevice *device), *device = current_device)
DRIVER_API(cuCtxGetLimit, CONTEXT, (size_t *value, CUlimit), *value = 1 << 20)
DRIVER_API(cuCtxSetLimit, CONTEXT, (CUlimit, size_t), )
DRIVER_API(cuPointerGetAttribute, CONTEXT, (void *result, CUpointer_attribute which, CUdeviceptr address),
    if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
    auto found = find_allocation(reinterpret_cast<void *>(address));
    if (!found || (found->second.device != PINNED && found->second.device != current_device)) return CUDA_ERROR_INVALID_VALUE;
    *static_cast<CUdeviceptr *>(result) = address)
DRIVER_API(cuModuleLoadData, CONTEXT, (CUmodule *module, const void *image),
    auto elf = static_cast<const unsigned char *>(image);  // e_flags holds the target, in a byte that the ABI's version sets
    if (memcmp(elf, "\177ELF", 4) || elf[elf[8] < 8 ? 48 : 49] != card.sm) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    *module = reinterpret_cast<CUmodule>(new Function{"", current_device}))  // Triton's modules have one function each
DRIVER_API(cuModuleGetFunction, CONTEXT, (CUfunction *function, CUmodule module, const char *name),
    describe(reinterpret_cast<Function *>(module)->name = name);
    g.functions.insert(*function = reinterpret_cast<CUfunction>(module)))
DRIVER_API(cuModuleUnload, CONTEXT, (CUmodule module), if (!g.functions.erase(module)) return CUDA_ERROR_INVALID_HANDLE)
DRIVER_API(cuFuncGetAttribute, CONTEXT, (int *value, CUfunction_attribute which, CUfunction),
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)
DRIVER_API(cuFuncSetCacheConfig, CONTEXT, (CUfunction, CUfunc_cache), )
DRIVER_API(cuFuncSetAttribute, CONTEXT, (CUfunction function, CUfunction_attribute which, int value),
    if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > card.shared_limit) return CUDA_ERROR_INVALID_VALUE;
    reinterpret_cast<Function *>(function)->shared_limit = value)
DRIVER_API(cuLaunchKernelEx, CONTEXT, (const CUlaunchConfig *c, CUfunction function, void **values, void **),
    dim3 grid(c->gridDimX, c->gridDimY, c->gridDimZ), block(c->blockDimX, c->blockDimY, c->blockDimZ);
    return launch_triton(function, grid, block, c->sharedMemBytes, c->hStream, values))
DRIVER_API(cuLaunchKernel, CONTEXT,
    (CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y, unsigned block_z,
     unsigned shared, CUstream handle, void **values, void **),
    return launch_triton(function, dim3(x, y, z), dim3(block_x, block_y, block_z), shared, handle, values))

// NVIDIA's own runtime starts here. It is reached by cuBLAS and CUPTI, and by any cuda* call missing above.
extern "C" CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *) {
    if (!strcmp(name, "cuInit")) note("NVIDIA's own runtime was reached, by a call that the mock lacks");
    return *function = nullptr, CUDA_ERROR_NOT_FOUND;
}
