// A stand-in for CUDA 13's runtime (cuda*) and driver (cu*), for the real torch and Triton. See README.md.
//
// Device memory is host memory, and a stream is a queue with a thread of its own. One lock guards all state.
// The two APIs share their error numbers, so each rule is written once and returns an int.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cxxabi.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

static_assert(CUDART_VERSION / 1000 == 13, "the signatures below are those of CUDA 13");

using std::string, std::vector, std::shared_ptr, std::make_shared, std::to_string;

#define TRY(expression) do { if (int error_ = (expression)) return error_; } while (0)

namespace {

// Each of these needs those before it.
#include "machine.h"
#include "logs.h"
#include "state.h"
#include "calls.h"
#include "streams.h"
#include "captures.h"
#include "events.h"
#include "allocations.h"
#include "kernels.h"
#include "devices.h"

}  // namespace

// Defines an exported function whose body runs under the lock, and is logged.
#define API(Result, is_runtime, name, needs, parameters, ...) \
    extern "C" Result name parameters { return Result(call(#name, needs, is_runtime, [&]() -> int { __VA_ARGS__; return 0; })); }
#define RUNTIME(...) API(cudaError_t, true, __VA_ARGS__)
#define DRIVER_API(...) API(CUresult, false, __VA_ARGS__)

#include "runtime_api.h"
#include "driver_api.h"

// For sitecustomize.py

extern "C" int mock_has_function(void *handle) {
    std::lock_guard lock(g.lock);
    return g.functions.count(handle);
}

// Each parameter is three ints: its kind as a character, its bytes, and what divides its value.
extern "C" void mock_set_program(void *handle, Program program, int threads, int n_parameters, const int *parameters) {
    std::lock_guard lock(g.lock);
    Function &function = *static_cast<Function *>(handle);
    function.program = program, function.threads = threads;
    for (const int *p = parameters; p < parameters + 3 * n_parameters; p += 3) function.parameters.push_back({char(p[0]), p[1], p[2]});
}
