// Runs each micro-kernel on every shape up to 128 and every format, in heap blocks of exactly the tiles' sizes.

#include <stdio.h>
#include <stdlib.h>

#include "prelude.h"

static float *tile(int size) {
    float *values;
    if (posix_memalign((void **)&values, 64, size * sizeof(float))) abort();
    for (int i = 0; i < size; i++) values[i] = rand() % 9 - 4;  // small whole numbers, so sums are exact
    return values;
}

static Matrix stored(const float *values, int rows, int columns, int format) {
    if (format == F32) return (Matrix){values, columns, F32, columns};
    uint16_t *bits = malloc(rows * columns * sizeof *bits);
    for (int i = 0; i < rows * columns; i++) bits[i] = format == BF16 ? bf16_to_bits(values[i]) : f16_to_bits(values[i]);
    return (Matrix){bits, columns, format, columns};
}

static int multiplies_integers(int m, int n, int k, int are_nibbles) {
    int8_t *a = malloc(m * k), *b = malloc(k * n), *quads = (int8_t *)tile(k * n / 4);
    int32_t *acc = (int32_t *)tile(m * n), *out = (int32_t *)tile(m * n), used = 1 + rand() % m;
    int extreme = n == 16 ? -128 : 120;  // 120 is 16 * 8 - 8
    for (int i = 0; i < m * k; i++) a[i] = i < k && n <= 32 ? extreme : rand();  // the first row has the largest sums
    for (int p = 0; p < k; p++)
        for (int j = 0; j < n; j++)
            quads[(p / 4 * n + j) * 4 + p % 4] = b[p * n + j] = are_nibbles ? (j ? rand() % 16 : 15) : j > 1 ? rand() : j ? 127 : -128;
    for (int i = 0; i < k * n / 4; i++) ((int32_t *)quads)[i] = as_multiplied(((int32_t *)quads)[i], are_nibbles);
    integer_dot(used, n, k, out, a, k, (int32_t *)quads, acc, are_nibbles, (int32_t *)tile((m + n) * k / 2), (int32_t *)tile(m));
    for (int i = 0; i < used * n; i++) {
        for (int p = 0; p < k; p++) out[i] -= a[i / n * k + p] * b[p * n + i % n];
        if (out[i] != acc[i]) return 0;
    }
    return 1;
}

int main(void) {
    int shapes = 0;
    for (int m = 1; m <= 128; m *= 2)
        for (int n = 1; n <= 128; n *= 2)
            for (int k = 1; k <= 128; k *= 2, shapes++) {
                float *a = tile(m * k), *rows = tile(n * k), *b = tile(k * n);
                float *acc = tile(m * n), *expected = tile(m * n);
                for (int i = 0; i < m * n; i++) {
                    expected[i] = acc[i];
                    for (int p = 0; p < k; p++) expected[i] += a[i / n * k + p] * rows[i % n * k + p];
                }
                for (int format = F32; format <= F16; format++) {
                    float *out = tile(m * n), *by_rows = tile(m * n);
                    transpose(n, k, b, stored(rows, n, k, format), NULL, 0);
                    dot(m, n, k, out, a, stored(b, k, n, format), acc);
                    dot_of_rows(m, m, n, k, by_rows, a, stored(rows, n, k, format), acc);
                    for (int i = 0; i < m * n; i++)
                        if (out[i] != expected[i] || by_rows[i] != expected[i])
                            return printf("wrong at %d x %d x %d in format %d\n", m, n, k, format);

                    // Only the first rows, and no accumulator.
                    int used = 1 + rand() % m;
                    float *few = tile(used * n), *few_by_rows = tile(used * n);
                    dot(used, n, k, few, a, stored(b, k, n, format), NULL);
                    dot_of_rows(m, used, n, k, few_by_rows, a, stored(rows, n, k, format), NULL);
                    for (int i = 0; i < used * n; i++)
                        if (few[i] != expected[i] - acc[i] || few_by_rows[i] != few[i])
                            return printf("wrong at %d of %d x %d x %d in format %d\n", used, m, n, k, format);
                    if (m * n <= 16 && k >= 16) {
                        Vector sums[16] = {0};
                        float *all = memset(tile(m * n), 0, m * n * sizeof(float));
                        multiply_rows(m, used, n, k, sums, stored(a, used, k, format), stored(rows, n, k, format));
                        add_up_lanes(m * n, all, sums);
                        for (int i = 0; i < used * n; i++)
                            if (all[i] != few[i]) return printf("wrong at %d x %d x %d in lanes\n", m, n, k);
                    }
                }
                if (n >= 16 && k >= 4 && !(multiplies_integers(m, n, k, 0) && multiplies_integers(m, n, k, 1)))
                    return printf("wrong at %d x %d x %d in integers\n", m, n, k);
                for (int format = F32; format <= BF16 && MULTIPLIES_PAIRS && n >= LANES && k >= 2 * LANES; format++) {
                    float *left = tile(m * k / 2), *right = tile(k * n / 2), *out = tile(m * n);
                    pair_up_columns(m, k, left, stored(a, m, k, format));
                    if (format == BF16) transpose(n, k, right, stored(rows, n, k, BF16), NULL, 1);
                    else pair_up_rows(k, n, right, stored(b, k, n, F32));
                    dot(m, n, k / 2, out, left, (Matrix){right, n, PAIRS}, acc);
                    for (int i = 0; i < m * n; i++)
                        if (out[i] != expected[i]) return printf("wrong at %d x %d x %d in pairs\n", m, n, k);
                }
            }
    printf("%d shapes agree\n", shapes);
}
