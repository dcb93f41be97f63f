// Checks a launch, and runs the C that sitecustomize.py has built from the kernel's IR.

struct Argument { union { void *pointer; int64_t integer; double real; }; uint64_t bytes; };  // as prelude.h

Argument read_argument(Parameter parameter, const void *value) {
    Argument argument{};
    if (parameter.kind == 'f') argument.real = parameter.bytes == 4 ? *(const float *)value : *(const double *)value;
    else if (parameter.bytes == 8) argument.integer = *(const int64_t *)value;
    else if (parameter.bytes == 4) argument.integer = *(const int32_t *)value;
    else argument.integer = parameter.bytes == 2 ? *(const int16_t *)value : *(const int8_t *)value;
    return argument;
}

// The fault that an argument would cause: the code was compiled for aligned values and reachable memory.
int fault_of(const Function &function, Parameter parameter, Argument argument) {
    if (parameter.kind != 'f' && argument.integer % parameter.divisor) return cudaErrorMisalignedAddress;
    if (parameter.kind != 'p' || !argument.pointer) return 0;
    auto found = find_allocation(argument.pointer);
    return found && (found->second.device == PINNED || found->second.device == function.device) ? 0 : cudaErrorIllegalAddress;
}

int launch_triton(void *handle, dim3 grid, dim3 block, unsigned shared, void *stream_handle, void **values) {
    STREAM(stream_handle);
    if (!g.functions.count(handle)) return CUDA_ERROR_INVALID_HANDLE;
    const Function &function = *static_cast<Function *>(handle);
    describe(function.name);
    if (function.device != stream->device) return CUDA_ERROR_INVALID_HANDLE;
    int threads = block.x * block.y * block.z;
    bool fits = grid.x && grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535;
    if (!fits || threads > 1024 || int(shared) > function.shared_limit) return CUDA_ERROR_INVALID_VALUE;
    if (function.threads && threads != function.threads) return CUDA_ERROR_INVALID_VALUE;
    if (!function.program) {
        note("not run (no C for it): " + function.name);
        return submit(stream, {});
    }
    vector<Argument> arguments;
    for (Parameter parameter : function.parameters) {
        arguments.push_back(read_argument(parameter, *values++));
        if (int fault = fault_of(function, parameter, arguments.back())) {
            note(function.name + ", argument " + to_string(arguments.size()) + ": " + error_text(fault));
            return submit(stream, {[=] { return fault; }});
        }
    }
    return submit(stream, {[=, program = function.program] {
        int size[] = {int(grid.x), int(grid.y), int(grid.z)}, id[3];
        for (id[2] = 0; id[2] < size[2]; id[2]++)
            for (id[1] = 0; id[1] < size[1]; id[1]++)
                for (id[0] = 0; id[0] < size[0]; id[0]++)
                    if (program(arguments.data(), id, size)) return int(cudaErrorAssert);
        return 0;
    }});
}

// Of torch's own kernels only torch.cuda._sleep does anything.
int launch_torch(const void *stub, void **values, void *stream_handle) {
    STREAM(stream_handle);
    string name = g.torch_kernels.count(stub) ? g.torch_kernels[stub] : "?";
    if (char *readable = abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr)) name = readable, free(readable);
    describe(name);
    if (name.find("spin_kernel") != string::npos) {
        std::chrono::nanoseconds length(int64_t(*static_cast<int64_t *>(values[0]) / CYCLES_PER_NS));
        return submit(stream, {[=] { return std::this_thread::sleep_for(length), 0; }});
    }
    note("not run (torch's): " + name.substr(0, 150));
    return submit(stream, {});
}

struct Configuration { dim3 grid, block; size_t shared; void *stream; };
thread_local Configuration pushed;
