// `tl.dot` of int8. A lane holds a quad: four bytes that are neighbours along k. One instruction multiplies
// them with another quad and adds up the products, where a float would need four.

typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int32_t Quad __attribute__((aligned(1), may_alias));

// x86 has three such instructions. C cannot name them without a header that is slow to compile.
enum Method {
    BYTES,    // unsigned bytes times signed ones, added in 32 bits. Only newer processors have it, as VNNI
    NIBBLES,  // the same, added in 16 bits. So it is exact only for 32 numbers, with one side of 4 bits
    SHORTS,   // two signed numbers of 16 bits in each lane, so it takes twice as many steps
};
#if LANES == 16 ? defined(__AVX512BW__) : defined(__AVX2__)
#define HAS_INTEGER_PRODUCTS 1
#else
#define HAS_INTEGER_PRODUCTS 0
#endif
#if HAS_INTEGER_PRODUCTS && defined(__AVX512VNNI__)
#define VNNI "vpdpbusd"
#elif HAS_INTEGER_PRODUCTS && LANES == 8 && defined(__AVXVNNI__)
#define VNNI "%{vex%} vpdpbusd"
#endif

INLINE Ints multiply_shorts(Ints a, Ints b) {
#if HAS_INTEGER_PRODUCTS
    __asm__("vpmaddwd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

INLINE Ints add_products(Ints sum, Ints a, Ints b, enum Method method) {
#ifdef VNNI
    if (method == BYTES) __asm__(VNNI " %2, %1, %0" : "+v"(sum) : "v"(b), "v"(a));
#elif HAS_INTEGER_PRODUCTS
    // As one statement, or gcc would keep all the products and add them later, from the stack.
    Ints products;
    if (method == NIBBLES) __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(b), "v"(a));
    else __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(b), "v"(a));
#else
    sum += multiply_shorts(a, b);
#endif
    return sum;
}

// As `dot_patch`. Here k counts lanes, and each row of the result also gets that row's `extra`.
INLINE void integer_patch(int rows, int columns, int n, int k, int32_t *out, const int8_t *a, long a_stride, const int32_t *b,
                          const int32_t *acc, const int32_t *extra, int at, enum Method method) {
    Ints patch[DOT_ROWS][DOT_COLUMNS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < columns; c++) patch[r][c] = (Ints){0};
    LOAD_AGAIN;
    ROLLED for (int p = 0; p < k; p++)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int c = 0; c < columns; c++)
                patch[r][c] = add_products(patch[r][c], (Ints){0} + ((const Quad *)&a[r * a_stride])[p], ((const Ints *)&b[p * n])[c], method);
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int c = 0; c < columns; c++) {
            Ints sum = patch[r][c];
            if (method == NIBBLES) sum = multiply_shorts(sum, (Ints){0} + 0x10001);  // adds the two halves
            if (acc) sum += ((const Ints *)&acc[at + r * n])[c];
            ((Ints *)&out[at + r * n])[c] = sum + (extra ? extra[r] : 0);
        }
}

INLINE void integer_patches(int m, int n, int k, int32_t *out, const int8_t *a, long a_stride, const int32_t *b,
                            const int32_t *acc, const int32_t *extra, enum Method method) {
    const int columns = shorter(n / LANES, DOT_COLUMNS);
#define INTEGER_PATCH(rows) \
    integer_patch(rows, columns, n, k, out, &a[i * a_stride], a_stride, &b[j], acc, extra ? &extra[i] : NULL, i * n + j, method)
    EACH_PATCH(INTEGER_PATCH);
}

// The even bytes of some quads as shorts, and the odd ones.
INLINE void part_bytes(int n_quads, int32_t *even, int32_t *odd, const Quad *quads, int are_signed) {
    typedef int16_t Half __attribute__((aligned(1), may_alias));
    for (int i = 0; i < 2 * n_quads; i++) {
        int16_t two = ((const Half *)quads)[i];
        ((Half *)even)[i] = are_signed ? (int16_t)(two << 8) >> 8 : two & 255;
        ((Half *)odd)[i] = are_signed ? two >> 8 : (uint16_t)two >> 8;
    }
}

// For one row it is cheaper to part a than b. So a = 16 * high + low, with both from -8 to 8.
INLINE void one_row_in_nibbles(int n, int n_quads, int32_t *out, const int8_t *a, const int32_t *b, const int32_t *acc, int32_t extra) {
    int8_t low[32], high[32];
    for (int p = 0; p < 4 * n_quads; p++) low[p] = ((a[p] + 8) & 15) - 8, high[p] = (a[p] + 8) >> 4;
    LOAD_AGAIN;
    const int columns = shorter(n / LANES, 4);
    for (int j = 0; j < n; j += columns * LANES) {
        Ints lows[4] = {0}, highs[4] = {0};
        UNROLLED for (int p = 0; p < n_quads; p++)
            UNROLLED for (int c = 0; c < columns; c++) {
                Ints quads = ((const Ints *)&b[p * n + j])[c];
                lows[c] = add_products(lows[c], (Ints){0} + ((const Quad *)low)[p], quads, NIBBLES);
                highs[c] = add_products(highs[c], (Ints){0} + ((const Quad *)high)[p], quads, NIBBLES);
            }
        UNROLLED for (int c = 0; c < columns; c++) {
            Ints sum = multiply_shorts(lows[c], (Ints){0} + 0x10001) + multiply_shorts(highs[c], (Ints){0} + 0x100010);
            ((Ints *)&out[j])[c] = sum + extra + (acc ? ((const Ints *)&acc[j])[c] : (Ints){0});
        }
    }
}

// The instructions want b unsigned. Flipping a byte's top bit adds 128 to it.
INLINE int32_t as_multiplied(int32_t quad, int are_nibbles) { return are_nibbles ? quad : quad ^ 0x80808080; }

// out[m, n] = acc[m, n] + a[m, k] @ b[k, n]. b is [k / 4, n] of quads, each `as_multiplied`. n is whole vectors.
// `scratch` has room for (m + n) * k / 2 lanes, and `extra` for m.
INLINE void integer_dot(int m, int n, int k, int32_t *out, const int8_t *a, long a_stride, const int32_t *b, const int32_t *acc,
                        int are_nibbles, int32_t *scratch, int32_t *extra) {
    const int n_quads = k / 4;
    if (are_nibbles) extra = NULL;
    for (int i = 0; i < m && extra; i++) {  // what those 128 add to a row is the same in each column
        uint32_t sum = 0;
        for (int p = 0; p < k; p++) sum += (uint8_t)(a[i * a_stride + p] ^ 0x80);
        extra[i] = -128 * (sum - 128 * k);
    }
#ifdef VNNI
    integer_patches(m, n, n_quads, out, a, a_stride, b, acc, extra, BYTES);
#else
    if (k <= 32 && HAS_INTEGER_PRODUCTS) {
        if (are_nibbles) return integer_patches(m, n, n_quads, out, a, a_stride, b, acc, NULL, NIBBLES);
        if (m == 1) return one_row_in_nibbles(n, n_quads, out, a, b, acc, *extra);
    }
    int32_t *b_shorts = scratch, *a_shorts = scratch + 2 * n_quads * n;
    for (int i = 0; i < m; i++)
        part_bytes(n_quads, &a_shorts[2 * i * n_quads], &a_shorts[(2 * i + 1) * n_quads], (const Quad *)&a[i * a_stride], 1);
    part_bytes(n_quads * n, b_shorts, b_shorts + n_quads * n, b, 0);
    integer_patches(m, n, 2 * n_quads, out, (const int8_t *)a_shorts, 8 * n_quads, b_shorts, acc, extra, SHORTS);
#endif
}
