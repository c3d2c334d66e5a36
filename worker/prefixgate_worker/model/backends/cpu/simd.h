/* The processor's widest float32 vector, through the vector extensions of GCC and Clang. */

#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

/* A loop with constant bounds over an array of vectors, unrolled, keeps the array in registers. */
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

/* These two touch at most `count` floats, at any alignment. */
INLINE floats load(const float *from, int64_t count) {
    floats whole, part = {0};
    if (count >= LANES) return memcpy(&whole, from, sizeof whole), whole;
    memcpy(&part, from, count * sizeof(float));
    return part;
}

INLINE void store(float *to, int64_t count, floats x) {
    if (count >= LANES) memcpy(to, &x, sizeof x);
    else memcpy(to, (floats[]){x}, count * sizeof(float));
}

INLINE floats splat(float x) { return x - (floats){0}; }

INLINE floats where(ints condition, floats yes, floats no) {
    return (floats)((condition & (ints)yes) | (~condition & (ints)no));
}

INLINE floats larger(floats a, floats b) { return where(a > b, a, b); }

/* 2^x for x <= 0, within 3e-7. It is 0 below -64, so that no product with it is a slow denormal. */
INLINE floats exp2_negative(floats x) {
    const float rounder = 0x1.8p23f + 127; /* leaves round(x), as an exponent, in the low bits */
    floats rounded = x + rounder;
    floats f = x - (rounded - rounder);
    floats p = f * 0.00132647271f + 0.00967151286f;
    p = ((((p * f + 0.0555073375f) * f + 0.240222421f) * f + 0.693146978f) * f + 1.0f);
    return where(x < -64.0f, splat(0), p * (floats)((words)rounded << 23));
}
