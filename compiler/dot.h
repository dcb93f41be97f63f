// `tl.dot` and `tl.trans`. Every size is a power of two. Sizes and formats are constants once these
// functions are inlined, so only one branch of each remains.

#include "vectors.h"

#define DOT_ROWS 6  // by DOT_COLUMNS accumulators: 24 of 32 registers, or 12 of 16
#define DOT_COLUMNS (LANES == 16 ? 4 : 2)

// Covers [m, n] with patches that are `columns` vectors wide. Each begins at row i and column j.
#define EACH_PATCH(patch)                                                     \
    for (int j = 0, rest = m % DOT_ROWS; j < n; j += columns * LANES) {       \
        int i = 0;                                                            \
        for (; i < m - rest; i += DOT_ROWS) patch(DOT_ROWS);                  \
        if (__builtin_constant_p(m)) patch(m % DOT_ROWS);                     \
        else {                                                                \
            if (rest & 4) patch(4), i += 4;                                   \
            if (rest & 2) patch(2), i += 2;                                   \
            if (rest & 1) patch(1);                                           \
        }                                                                     \
    }

// A patch of the result, which stays in registers for all of k. It begins at element `at` of out and acc.
INLINE void dot_patch(int rows, int columns, int n, int k, float *out, const float *a, Matrix b, const float *acc, int at) {
    Vector patch[DOT_ROWS][DOT_COLUMNS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < columns; c++) patch[r][c] = acc ? ((const Vector *)&acc[at + r * n])[c] : (Vector){0};
    _Pragma("GCC unroll 4") for (int p = 0; p < k; p++) {
        prefetch_row(b, p, columns * LANES);
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int c = 0; c < columns; c++)
                patch[r][c] = multiply_add(patch[r][c], &a[r * k + p], vector_at(b, p, c * LANES), b.format == PAIRS);
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < columns; c++) ((Vector *)&out[at + r * n])[c] = patch[r][c];
}

// out[m, n] = acc[m, n] + a[m, k] @ b[k, n]. `acc` may be `out`, or NULL for zeros. Only m may be unknown.
// If b is PAIRS, so is a, and k counts pairs.
INLINE void dot(int m, int n, int k, float *out, const float *a, Matrix b, const float *acc) {
    if (n < LANES) {
        for (int i = 0; i < m; i++)
            for (int j = 0; j < n; j++) {
                float sum = acc ? acc[i * n + j] : 0;
                for (int p = 0; p < k; p++) sum += a[i * k + p] * element_at(b, p, j);
                out[i * n + j] = sum;
            }
        return;
    }
    const int columns = shorter(n / LANES, DOT_COLUMNS);
#define PATCH(rows) dot_patch(rows, columns, n, k, out, &a[i * k], corner(b, 0, j), acc, i * n + j)
    EACH_PATCH(PATCH);
}

// The same for b[n, k].T, row by row. For a small m that beats transposing b. It needs only the rows in use.
INLINE void dot_of_rows(int m, int used, int n, int k, float *out, const float *a, Matrix b, const float *acc) {
    if (n < LANES || k < LANES) {
        for (int i = 0; i < used; i++)
            for (int j = 0; j < n; j++) {
                float sum = acc ? acc[i * n + j] : 0;
                for (int p = 0; p < k; p++) sum += a[i * k + p] * element_at(b, j, p);
                out[i * n + j] = sum;
            }
        return;
    }
    const int rows = shorter(__builtin_constant_p(used) ? used : m, 4);
    for (int i = 0; i < used; i += rows)
        for (int j = 0; j < n; j += LANES) {
            Vector products[4][LANES];
            for (int c = 0; c < LANES; c += 2) {
                Vector patch[4][2] = {0};
                prefetch_row(b, j + c, k), prefetch_row(b, j + c + 1, k);
                _Pragma("GCC unroll 2") for (int p = 0; p < k; p += LANES)
                    UNROLLED for (int r = 0; r < rows; r++)
                        UNROLLED for (int d = 0; d < 2; d++)
                            patch[r][d] += *(const Vector *)&a[shorter(i + r, used - 1) * k + p] * vector_at(b, j + c + d, p);
                UNROLLED for (int r = 0; r < rows; r++) products[r][c] = patch[r][0], products[r][c + 1] = patch[r][1];
            }
            for (int r = 0, at = i * n + j; r < shorter(rows, used - i); r++, at += n)
                *(Vector *)&out[at] = (acc ? *(const Vector *)&acc[at] : (Vector){0}) + sum_of_each(products[r]);
        }
}

// sums[m, n] += a[m, k] * b[n, k], lane by lane. It is one step of a loop, through which the sums stay in registers.
INLINE void multiply_rows(int m, int used, int n, int k, Vector *sums, Matrix a, Matrix b) {
    const int are_pairs = a.format == BF16 && b.format == BF16 && k >= 2 * LANES;
    if (used <= 0) return;
    ROLLED for (int p = 0; p < k; p += (1 + are_pairs) * LANES)
        UNROLLED for (int i = 0; i < m; i++)
            UNROLLED for (int j = 0; j < n; j++) {
                const int row = i < used ? i : 0;
                if (are_pairs) sums[i * n + j] = add_pairs(sums[i * n + j], corner(a, row, p).data, corner(b, j, p).data);
                else sums[i * n + j] += vector_at(a, row, p) * vector_at(b, j, p);
            }
}

INLINE void add_up_lanes(int n, float *out, Vector *sums) {
    UNROLLED for (int i = 0; i < n; i += LANES) {
        Vector totals = sum_of_each(&sums[i]);
        for (int lane = 0; lane < shorter(n, LANES); lane++) out[i + lane] += totals[lane];
    }
}

// out[columns, rows] = in[rows, columns].T, a square of vectors at a time. As many bytes at `later` are prefetched.
// With `keeps_pairs`, out is [columns / 2, rows] of PAIRS.
INLINE void transpose(int rows, int columns, float *out, Matrix in, const char *later, int keeps_pairs) {
    if (rows < LANES || columns < LANES) {
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < columns; j++) out[j * rows + i] = element_at(in, i, j);
        return;
    }
    // Two bf16 can travel in one lane and be parted afterwards, which halves the shuffles.
    const int per_lane = in.format == BF16 && columns >= 2 * LANES ? 2 : 1;
    for (int i = 0; i < rows; i += LANES)
        for (int j = 0; j < columns; j += per_lane * LANES) {
            Vector square[LANES];
            UNROLLED for (int r = 0; r < LANES; r++) prefetch_row(corner(in, 0, j), i + r, per_lane * LANES);
            const int size = per_lane * LANES * LANES, bytes = element_size(in);
            if (later) prefetch(later, rows * columns * bytes, (i * columns + j * LANES) / size, rows * columns / size);
            UNROLLED for (int r = 0; r < LANES; r++)
                square[r] = per_lane == 2 ? *(const Vector *)corner(in, i + r, j).data : vector_at(in, i + r, j);
            transpose_square(square);
            UNROLLED for (int r = 0; r < LANES; r++) {
                const int parts = per_lane == 2 && !keeps_pairs;
                float *to = &out[(keeps_pairs ? j / 2 + r : j + per_lane * r) * rows + i];
                *(Vector *)to = parts ? (Vector)((Words)square[r] << 16) : square[r];
                if (parts) *(Vector *)&to[rows] = (Vector)((Words)square[r] & 0xFFFF0000);
            }
        }
}
