// `tl.dot` and `tl.trans` for tiles of floats. Every size is a power of two, and a constant once these
// are inlined, so only one branch of each remains.

#if defined(__AVX512F__)
#define LANES 16
#define DOT_COLUMNS 4
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX__)
#define LANES 8
#define DOT_COLUMNS 2
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LANES 4
#define DOT_COLUMNS 2
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#endif
#define DOT_ROWS 6  // by DOT_COLUMNS accumulators: 24 of 32 registers, or 12 of 16

typedef float Vector __attribute__((vector_size(4 * LANES), may_alias));

#ifdef __clang__
#define ZIP(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
typedef int Lanes __attribute__((vector_size(4 * LANES)));
#define ZIP(a, b, lanes) __builtin_shuffle(a, b, (Lanes){lanes})
#endif

#define UNROLLED _Pragma("GCC unroll 16")

// A patch of the result, which stays in registers for all of k.
INLINE void dot_patch(int rows, int columns, int n, int k, float *out, const float *a, const float *b, const float *acc) {
    Vector patch[DOT_ROWS][DOT_COLUMNS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < columns; c++) patch[r][c] = ((const Vector *)&acc[r * n])[c];
    _Pragma("GCC unroll 4") for (int p = 0; p < k; p++)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int c = 0; c < columns; c++)
                patch[r][c] += a[r * k + p] * ((const Vector *)&b[p * n])[c];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < columns; c++) ((Vector *)&out[r * n])[c] = patch[r][c];
}

// out[m, n] = acc[m, n] + a[m, k] @ b[k, n]. `out` may be `acc`.
INLINE void dot(int m, int n, int k, float *out, const float *a, const float *b, const float *acc) {
    if (n < LANES) {
        for (int i = 0; i < m; i++)
            for (int j = 0; j < n; j++) {
                float sum = acc[i * n + j];
                for (int p = 0; p < k; p++) sum += a[i * k + p] * b[p * n + j];
                out[i * n + j] = sum;
            }
        return;
    }
    const int columns = n / LANES < DOT_COLUMNS ? n / LANES : DOT_COLUMNS, whole = m - m % DOT_ROWS;
    for (int j = 0; j < n; j += columns * LANES) {
        for (int i = 0; i < whole; i += DOT_ROWS)
            dot_patch(DOT_ROWS, columns, n, k, &out[i * n + j], &a[i * k], &b[j], &acc[i * n + j]);
        dot_patch(m - whole, columns, n, k, &out[whole * n + j], &a[whole * k], &b[j], &acc[whole * n + j]);
    }
}

// Interleaving the first half of a square's rows with the second, log2(LANES) times, transposes it.
INLINE void transpose(int rows, int columns, float *out, const float *in) {
    if (rows < LANES || columns < LANES) {
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < columns; j++) out[j * rows + i] = in[i * columns + j];
        return;
    }
    for (int i = 0; i < rows; i += LANES)
        for (int j = 0; j < columns; j += LANES) {
            Vector square[LANES], next[LANES];
            UNROLLED for (int r = 0; r < LANES; r++) square[r] = *(const Vector *)&in[(i + r) * columns + j];
            UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
                UNROLLED for (int r = 0; r < LANES / 2; r++) {
                    next[2 * r] = ZIP(square[r], square[r + LANES / 2], ZIP_LOW);
                    next[2 * r + 1] = ZIP(square[r], square[r + LANES / 2], ZIP_HIGH);
                }
                UNROLLED for (int r = 0; r < LANES; r++) square[r] = next[r];
            }
            UNROLLED for (int r = 0; r < LANES; r++) *(Vector *)&out[(j + r) * rows + i] = square[r];
        }
}
