// The widest vectors that this CPU has: how to fill one from a matrix, and how to shuffle them.

#if defined(__AVX512F__)
#define LANES 16
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4), FOUR_LANES(f, x, 8), FOUR_LANES(f, x, 12)
#elif defined(__AVX__)
#define LANES 8
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4)
#else
#define LANES 4
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0)
#endif
#define FOUR_LANES(f, x, first) f(x, (first)), f(x, (first + 1)), f(x, (first + 2)), f(x, (first + 3))

#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define UNROLLED _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Words){__VA_ARGS__})
#endif

// What gcc has loaded it keeps in registers, even if that pushes out the totals, which are used far more.
#define LOAD_AGAIN __asm__ volatile("" ::: "memory")

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

// A tile on the stack, or part of a tensor where it lies. It is widened to floats only in registers.
typedef struct {
    const void *data;
    long stride;
    enum { F32, BF16, F16, PAIRS } format;  // the last has two bf16 in the place of each float
    long ahead;  // in a tensor, the elements from here to the block that is likely to be next; else 0
} Matrix;

INLINE int element_size(Matrix m) { return m.format == F32 || m.format == PAIRS ? 4 : 2; }

INLINE Matrix corner(Matrix m, int row, int column) {
    m.data = (const char *)m.data + (row * m.stride + column) * element_size(m);
    return m;
}

INLINE float element_at(Matrix m, int row, int column) {
    const void *at = corner(m, row, column).data;
    if (m.format == F32) return *(const float *)at;
    return m.format == BF16 ? bf16_from_bits(*(const bf16 *)at) : f16_from_bits(*(const f16 *)at);
}

// A row at a time, between the arithmetic: a processor drops a whole block's prefetches if they come at once.
INLINE void prefetch_row(Matrix m, int row, int n_columns) {
    if (!m.ahead) return;
    const char *start = corner(m, row, m.ahead).data;
    for (int line = 0; line < n_columns * element_size(m); line += 64) __builtin_prefetch(start + line, 0, 2);
}

// x86 has an instruction for it, which C cannot name without a header that takes 0.3 s to compile.
INLINE Vector widen_f16(const f16 *halves) {
    Vector wide;
#ifdef __F16C__
    typedef f16 Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    // In a register: given an address, gcc would assume that any tile may overlap any tensor.
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "v"(*(const Halves *)halves));
#else
    for (int lane = 0; lane < LANES; lane++) wide[lane] = f16_from_bits(halves[lane]);
#endif
    return wide;
}

#define ELEMENT(array, lane) array[lane]

INLINE Vector vector_at(Matrix m, int row, int column) {
    const uint16_t *halves = corner(m, row, column).data;
    if (element_size(m) == 4) return *(const Vector *)halves;
    if (m.format == BF16) return (Vector)((Words){EACH_LANE(ELEMENT, halves)} << 16);
    return widen_f16(halves);
}

// out[rows, columns] = in, as floats. From a plain loop gcc makes more instructions: ten a vector, for fp16.
INLINE void widen(int rows, int columns, float *out, Matrix in) {
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j += LANES) *(Vector *)&out[i * columns + j] = vector_at(in, i, j);
}

// AMD's Zen 4 and 5 multiply two pairs of bf16 in each lane, in the time of one pair of floats. Only AMD has SSE4A.
#if defined(__AVX512BF16__) && defined(__SSE4A__)
#define MULTIPLIES_PAIRS 1
#else
#define MULTIPLIES_PAIRS 0
#endif

typedef uint32_t Pair __attribute__((may_alias));

// sum + *a * b, with the same a in each lane.
INLINE Vector multiply_add(Vector sum, const float *a, Vector b, int are_pairs) {
    if (!are_pairs) return sum + *a * b;
#if MULTIPLIES_PAIRS
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"((Words){0} + *(const Pair *)a), "v"(b));
#endif
    return sum;
}

// sum + a * b, for two vectors of PAIRS. A bf16 is the upper half of a float.
INLINE Vector add_pairs(Vector sum, const Vector *a, const Vector *b) {
#if MULTIPLIES_PAIRS
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(*a), "v"(*b));
    return sum;
#else
    sum += (Vector)((Words)*a << 16) * (Vector)((Words)*b << 16);
    return sum + (Vector)((Words)*a & 0xFFFF0000) * (Vector)((Words)*b & 0xFFFF0000);
#endif
}

// Both have already been rounded to bf16.
INLINE Vector paired(Vector first, Vector second) { return (Vector)((Words)first >> 16 | ((Words)second & 0xFFFF0000)); }

// out[rows, columns / 2] = in[rows, columns], with each two columns as one of PAIRS.
#define EVERY_OTHER(first, lane) 2 * lane + first
INLINE void pair_up_columns(int rows, int columns, float *out, Matrix in) {
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j += 2 * LANES) {
            const Vector *from = corner(in, i, j).data;
#define COLUMNS(first) SHUFFLE(from[0], from[1], EACH_LANE(EVERY_OTHER, first))
            *(Vector *)&out[(i * columns + j) / 2] = in.format == BF16 ? *from : paired(COLUMNS(0), COLUMNS(1));
        }
}

// out[rows / 2, columns] = in[rows, columns], with each two rows as one of PAIRS.
INLINE void pair_up_rows(int rows, int columns, float *out, Matrix in) {
    for (int i = 0; i < rows; i += 2)
        for (int j = 0; j < columns; j += LANES)
            *(Vector *)&out[i / 2 * columns + j] = paired(vector_at(in, i, j), vector_at(in, i + 1, j));
}

// Cut two vectors into runs of `size` lanes. The even runs of both go to one, and the odd to the other.
#define EVEN_RUN(size, lane) (lane & size ? LANES + lane - size : lane)
#define ODD_RUN(size, lane) (lane & size ? LANES + lane : (lane + size) % LANES)
#define EVEN_RUNS(a, b, size) SHUFFLE(a, b, EACH_LANE(EVEN_RUN, size))
#define ODD_RUNS(a, b, size) SHUFFLE(a, b, EACH_LANE(ODD_RUN, size))
#define EACH_RUN_SIZE(step) step(8) step(4) step(2) step(1)

// Swap the two off-diagonal quarters of the square, then those of each quarter, and so on.
INLINE void transpose_square(Vector v[LANES]) {
#define SWAP_QUARTERS(size)                                                       \
    UNROLLED for (int r = 0; r < LANES; r++)                                      \
        if (size < LANES && !(r & size)) {                                        \
            Vector upper = v[r], lower = v[r + size];                             \
            v[r] = EVEN_RUNS(upper, lower, size), v[r + size] = ODD_RUNS(upper, lower, size); \
        }
    EACH_RUN_SIZE(SWAP_QUARTERS)
}

// Lane r is the sum of all lanes of v[r]: a transpose that adds as it goes. It overwrites v.
INLINE Vector sum_of_each(Vector v[LANES]) {
#define FOLD_PAIRS(size)                                           \
    UNROLLED for (int r = 0; r < size % LANES; r++)                \
        v[r] = EVEN_RUNS(v[r], v[r + size], size) + ODD_RUNS(v[r], v[r + size], size);
    EACH_RUN_SIZE(FOLD_PAIRS)
    return v[0];
}
