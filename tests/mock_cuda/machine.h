// The cards that it can pretend to be, and its settings.

struct Card { int sm; const char *name; int multiprocessors, shared_limit, threads_per_multiprocessor; };
constexpr Card CARDS[] = {
    {90, "Mock H100", 132, 227 << 10, 2048}, {86, "Mock A10", 72, 99 << 10, 1536}, {75, "Mock T4", 40, 64 << 10, 1024}};
constexpr int MAX_DEVICES = 8, DEFAULT_SHARED = 48 << 10, VERSION = 13000;
constexpr size_t QUEUE_DEPTH = 1024, PAGE = 4096, LARGEST_STAGED_COPY = 64 << 10, THREAD_STACK = 64 << 20;
constexpr double CYCLES_PER_NS = 1.98;

long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

const Card &chosen_card() {
    for (auto &each : CARDS)
        if (each.sm == setting("MOCK_CUDA_SM", 90)) return each;
    fputs("MOCK_CUDA_SM must be 75, 86 or 90\n", stderr);
    _exit(2);
}

const Card &card = chosen_card();
const char *visible = getenv("CUDA_VISIBLE_DEVICES");  // only an empty one is understood: it hides them all
const int n_devices = visible && !*visible ? 0 : std::min<long>(setting("MOCK_CUDA_DEVICES", 1), MAX_DEVICES);
const bool has_peer_access = setting("MOCK_CUDA_PEER_ACCESS", 1);
const size_t capacity = setting("MOCK_CUDA_MEMORY_MB", 6144) << 20;

int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
