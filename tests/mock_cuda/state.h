// All state. It is never freed, because torch's destructors still call in while the process exits.

struct Mark { bool is_done = false; int64_t time = 0; };  // one recording of an event
struct Stream;
struct Event { int device; unsigned flags; shared_ptr<Mark> mark; unsigned long long captured_in = 0; };

struct Command {
    std::function<int()> work;            // runs without the lock; a result other than 0 is a fault
    shared_ptr<Mark> sets, awaits;
    std::weak_ptr<Event> records, follows;  // in a graph: each launch makes `sets` or `awaits` from these
    bool needs_event = false;
};

struct Graph { int device; vector<Command> nodes; };
struct Capture { unsigned long long id; cudaStreamCaptureMode mode; pid_t thread; Graph *graph; bool is_spoiled; };

struct Stream {
    int device, priority, number;
    unsigned flags;
    std::deque<Command> queue;
    uint64_t n_submitted = 0, n_finished = 0;
    std::condition_variable has_work;
    std::unique_ptr<Capture> capture;
};

constexpr int PINNED = -1;
struct Allocation { size_t bytes; int device; };

using Program = const char *(*)(const void *arguments, const int *program_id, const int *grid);
struct Parameter { char kind; int bytes, divisor; };  // kind: p(ointer), i(nteger) or f(loat)
struct Function { string name; int device, shared_limit = DEFAULT_SHARED, threads = 0; Program program{}; vector<Parameter> parameters; };

struct State {
    std::mutex lock;
    std::condition_variable progress;
    std::map<uintptr_t, Allocation> allocations;
    std::set<Stream *> streams, capturing;
    std::map<void *, shared_ptr<Event>> events;
    std::set<std::pair<int, int>> peers;  // each GPU that has been given access to another
    std::set<void *> graphs, functions;
    std::map<const void *, const char *> torch_kernels;
    Stream *default_stream[MAX_DEVICES]{};
    size_t used[MAX_DEVICES]{};
    bool has_context[MAX_DEVICES]{}, is_started = false, is_forked = false;
    unsigned long long n_captures = 0;
    int fault = 0;
} &g = *new State;

thread_local int current_device, last_error;
thread_local bool is_bound;  // whether this thread has a current context
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local std::unique_lock<std::mutex> *held;
thread_local char detail[200];  // for the log

template <class Condition> void wait_until(Condition condition) { g.progress.wait(*held, condition); }
