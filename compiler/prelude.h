// What every generated kernel starts with: its arguments, and scalar helpers written so that a loop
// around them vectorises.

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define ALIGNED __attribute__((aligned(64)))
#define LIKELY(condition) __builtin_expect_with_probability(condition, 1, 0.999)

typedef struct {
    union {
        void *pointer;
        int64_t integer;
        double real;
    };
    uint64_t bytes;  // the extent of a tensor; 0 for a number
} Argument;

#include "checks.h"

// Try until no other thread got in between the read of `old` and the write of what was made from it.
#define UPDATE_ATOMICALLY(address, old, value)                                                      \
    for (__typeof__(old) new_; new_ = (value),                                                      \
         !__atomic_compare_exchange(address, &old, &new_, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);)

// How many of start, start + 1, ... are below the limit, or else at most equal to it.
INLINE int count_below(int64_t start, int64_t limit, int or_equal) {
    uint64_t gap = (uint64_t)limit - (uint64_t)start;
    return start > limit ? 0 : gap >= INT32_MAX ? INT32_MAX : (int)gap + or_equal;
}

INLINE int shorter(int a, int b) { return a < b ? a : b; }

// A loop that walks along a block of rows reads all of it, and the next program reads the next block. So
// each step asks for as much of that one as it reads of this one, in the order of the addresses, which
// is what memory is fastest at. This is where that begins.
INLINE const char *ahead_of(const void *tile, int rows, long row_bytes, long stride_bytes, long step, long least) {
    long block = rows * stride_bytes > least ? rows * stride_bytes : least;
    return (const char *)tile + block + (stride_bytes > row_bytes ? step * row_bytes * (rows - 1) : 0);
}

// One of several equal parts of these bytes. A prefetch never faults.
INLINE void prefetch(const char *start, int bytes, int part, int n_parts) {
    int size = bytes / n_parts;
    if (size < 64 && part * size % 64) return;
    _Pragma("GCC unroll 8") for (int line = 0; line < size; line += 64) {
#ifdef __SSE4A__  // on AMD it pays to bring a small block all the way into the first-level cache
        if (bytes <= 2048) __builtin_prefetch(start + part * size + line, 0, 3);
        else
#endif
        __builtin_prefetch(start + part * size + line, 0, 2);
    }
}

// Floats as bits

typedef uint16_t f16, bf16;

INLINE uint32_t f32_to_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
INLINE uint64_t f64_to_bits(double x) { uint64_t bits; memcpy(&bits, &x, 8); return bits; }
INLINE float f32_from_bits(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
INLINE double f64_from_bits(uint64_t bits) { double x; memcpy(&x, &bits, 8); return x; }

// bf16 is the upper half of a float.
INLINE float bf16_from_bits(bf16 bits) { return f32_from_bits((uint32_t)bits << 16); }
INLINE bf16 bf16_to_bits(float rounded) { return f32_to_bits(rounded) >> 16; }

INLINE float round_to_bf16(float x) {
    uint32_t bits = f32_to_bits(x);
    uint32_t to_nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
    return f32_from_bits(x == x ? to_nearest_even : 0x7FC00000);
}

// fp16 has 5 bits of exponent, biased by 15 in place of 127, and 13 fewer of mantissa.
INLINE float f16_from_bits(f16 half) {
    uint32_t bits = half, magnitude = bits & 0x7FFF;
    uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224 << 23 : 112 << 23);
    uint32_t subnormal = f32_to_bits((float)(int32_t)magnitude * 0x1p-24f);
    return f32_from_bits((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

INLINE f16 f16_to_bits(float rounded) {
    uint32_t bits = f32_to_bits(rounded), magnitude = bits & 0x7FFFFFFF;
    uint32_t normal = (magnitude - (magnitude >= 0x7F800000 ? 224 << 23 : 112 << 23)) >> 13;
    uint32_t subnormal = f32_to_bits(fabsf(rounded) + 0.5f) & 0x3FF;  // the last bit of 0.5 is worth 2^-24
    return (magnitude < 113 << 23 ? subnormal : normal) | (bits >> 16 & 0x8000);
}

INLINE float round_to_f16(float x) {
    // Adding a number 2^13 times as large pushes out the bits that fp16 has no room for.
    float magnitude = fabsf(x), power_of_two = f32_from_bits(f32_to_bits(x) & 0x7F800000);
    float large = (power_of_two > 0x1p-14f ? power_of_two : 0x1p-14f) * 0x1p13f;
    return copysignf(magnitude >= 65520.0f ? INFINITY : (magnitude + large) - large, x);
}

// This fp8 is the upper half of an fp16. A GPU converts what is too large to the largest number, not to infinity.
typedef uint8_t f8E5M2;
INLINE float f8E5M2_from_bits(f8E5M2 bits) { return f16_from_bits((f16)(bits << 8)); }
INLINE f8E5M2 f8E5M2_to_bits(float rounded) { return f16_to_bits(rounded) >> 8; }

INLINE float round_to_f8E5M2(float x) {
    float magnitude = fabsf(x), power_of_two = f32_from_bits(f32_to_bits(x) & 0x7F800000);
    float large = (power_of_two > 0x1p-14f ? power_of_two : 0x1p-14f) * 0x1p21f;
    return copysignf(magnitude >= 57344.0f ? 57344.0f : (magnitude + large) - large, x);
}

// Arithmetic

// A GPU gives an undefined number where a CPU would kill the process.
INLINE int64_t divide(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }
INLINE int64_t remainder_of(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }

INLINE int32_t multiply_high32(uint32_t a, uint32_t b) { return (uint64_t)a * b >> 32; }
INLINE int64_t multiply_high64(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }

#define PICK(a, b, take_a) ({ __auto_type a_ = (a); __auto_type b_ = (b); (take_a) ? a_ : b_; })
#define MIN_NUMBER(a, b) PICK(a, b, (a_ < b_) | (b_ != b_))
#define MAX_NUMBER(a, b) PICK(a, b, (a_ > b_) | (b_ != b_))
#define MIN_OR_NAN(a, b) PICK(a, b, (a_ < b_) | (a_ != a_))
#define MAX_OR_NAN(a, b) PICK(a, b, (a_ > b_) | (a_ != a_))

// e^x = 2^n * e^r, with n the whole number nearest to x / ln 2 and a Taylor series for the small rest r.
INLINE float vector_expf(float x) {
    const float rounder = 0x1.8p23f;  // a sum this large keeps no fraction, and n in its low bits
    float shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    float r = (x - n * 0.693145752f) - n * 1.42860677e-6f;  // ln 2 in two parts, the first product exact
    float series = 1.0f / 5040;
    series = series * r + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    float result = f32_from_bits(f32_to_bits(series) + (f32_to_bits(shifted) << 23));
    return x < -87.3f ? 0.0f : x <= 88.72283f ? result : x + INFINITY;
}
#define vector_exp exp

#include "dot.h"
#include "integer_dot.h"
