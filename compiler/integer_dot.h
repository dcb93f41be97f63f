// `tl.dot` of int8. A lane holds a quad: four bytes that are neighbours along k. One instruction multiplies
// them with another quad and adds up the products, where a float would need four.

typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int32_t Quad __attribute__((aligned(1), may_alias));

// x86 has three such instructions. C cannot name them without a header that is slow to compile.
enum Method {
    BYTES,    // unsigned bytes times signed ones, added in 32 bits. Only newer processors have it, as VNNI
    NIBBLES,  // the same, added in 16 bits. So it is exact only for 32 numbers from 0 to 15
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
INLINE void part_bytes(int n_quads, int32_t *even, int32_t *odd, const Quad *quads) {
    typedef int16_t Half __attribute__((aligned(1), may_alias));
    for (int i = 0; i < 2 * n_quads; i++) {
        int16_t two = ((const Half *)quads)[i];
        ((Half *)even)[i] = (int16_t)(two << 8) >> 8, ((Half *)odd)[i] = two >> 8;
    }
}

// With one row, each quad of b is used once. So it is parted in registers, and never stored.
INLINE void one_row_of_shorts(int n, int n_quads, int32_t *out, const int32_t *a_shorts, const int32_t *b, const int32_t *acc) {
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    const int columns = shorter(n / LANES, 8);
    for (int j = 0; j < n; j += columns * LANES) {
        Ints sums[8];
        UNROLLED for (int c = 0; c < columns; c++) sums[c] = acc ? ((const Ints *)&acc[j])[c] : (Ints){0};
        ROLLED for (int p = 0; p < n_quads; p++)
            UNROLLED for (int c = 0; c < columns; c++) {
                Shorts quads = ((const Shorts *)&b[p * n + j])[c];
                sums[c] = add_products(sums[c], (Ints){0} + a_shorts[p], (Ints)(quads << 8 >> 8), SHORTS);
                sums[c] = add_products(sums[c], (Ints){0} + a_shorts[n_quads + p], (Ints)(quads >> 8), SHORTS);
            }
        UNROLLED for (int c = 0; c < columns; c++) ((Ints *)&out[j])[c] = sums[c];
    }
}

// VNNI wants one side unsigned. Flipping a byte's top bit adds 128 to it.
INLINE int32_t as_multiplied(int32_t quad, int are_nibbles) {
#ifdef VNNI
    if (!are_nibbles) return quad ^ 0x80808080;
#endif
    return quad;
}

// out[m, n] = acc[m, n] + a[m, k] @ b[k, n]. b is [k / 4, n] of quads, each `as_multiplied`. n is whole vectors.
// `scratch` has room for (m + n) * k / 2 lanes.
INLINE void integer_dot(int m, int n, int k, int32_t *out, const int8_t *a, long a_stride, const int32_t *b, const int32_t *acc,
                        int are_nibbles, int32_t *scratch) {
    const int n_quads = k / 4;
#ifdef VNNI
    for (int i = 0; i < m && !are_nibbles; i++) {  // what those 128 add to a row is the same in each column
        uint32_t sum = 0;
        for (int p = 0; p < k; p++) sum += (uint8_t)(a[i * a_stride + p] ^ 0x80);
        scratch[i] = -128 * (sum - 128 * k);
    }
    integer_patches(m, n, n_quads, out, a, a_stride, b, acc, are_nibbles ? NULL : scratch, BYTES);
#else
    if (are_nibbles && k <= 32 && HAS_INTEGER_PRODUCTS)
        return integer_patches(m, n, n_quads, out, a, a_stride, b, acc, NULL, NIBBLES);
    int32_t *b_shorts = scratch, *a_shorts = scratch + 2 * n_quads * n;
    for (int i = 0; i < m; i++)
        part_bytes(n_quads, &a_shorts[2 * i * n_quads], &a_shorts[(2 * i + 1) * n_quads], (const Quad *)&a[i * a_stride]);
    if (m == 1) return one_row_of_shorts(n, n_quads, out, a_shorts, b, acc);
    part_bytes(n_quads * n, b_shorts, b_shorts + n_quads * n, b);
    integer_patches(m, n, 2 * n_quads, out, (const int8_t *)a_shorts, 8 * n_quads, b_shorts, acc, NULL, SHORTS);
#endif
}
