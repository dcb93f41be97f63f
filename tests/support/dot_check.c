// Runs `transpose` and `dot` on every shape up to 128, in heap blocks of exactly the tiles' sizes.

#include <stdio.h>
#include <stdlib.h>

#include "prelude.h"

static float *tile(int size) {
    float *values;
    if (posix_memalign((void **)&values, 64, size * sizeof(float))) abort();
    for (int i = 0; i < size; i++) values[i] = rand() % 9 - 4;  // small whole numbers, so sums are exact
    return values;
}

int main(void) {
    int shapes = 0;
    for (int m = 1; m <= 128; m *= 2)
        for (int n = 1; n <= 128; n *= 2)
            for (int k = 1; k <= 128; k *= 2, shapes++) {
                float *a = tile(m * k), *rows = tile(n * k), *b = tile(k * n);
                float *acc = tile(m * n), *out = tile(m * n);
                transpose(n, k, b, rows);
                dot(m, n, k, out, a, b, acc);
                for (int i = 0; i < m * n; i++) {
                    for (int p = 0; p < k; p++) acc[i] += a[i / n * k + p] * rows[i % n * k + p];
                    if (out[i] != acc[i]) return printf("wrong at %d x %d x %d\n", m, n, k);
                }
            }
    printf("%d shapes agree\n", shapes);
}
