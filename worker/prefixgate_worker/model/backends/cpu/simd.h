/* The processor's widest float32 vector, through the vector extensions of GCC and Clang.
 *
 * Identical answers rest on two rules here. The compiler fuses nothing by itself, so each rounding
 * is in the source. And no sum's order depends on the number of rows, threads or lanes.
 */

#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

/* A product keeps a tile of sums in registers: TILE_ROWS of TILE_VECTORS, or half as many rows of
 * WIDE vectors. */
#define TILE_ROWS 6
#define WIDE 4
#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif

#define LINE 64     /* bytes in a cache line */
#define STRANDS 16  /* A sum along a row adds every 16th number, and then joins the strands. */

/* A loop with constant bounds over an array of vectors, unrolled, keeps the array in registers. */
#define INLINE static inline __attribute__((always_inline))
#define IN_TWOS _Pragma("GCC unroll 2")
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t half; /* the bits of a float16 */
typedef half halves __attribute__((vector_size(2 * LANES)));
typedef floats loose_floats __attribute__((aligned(4), may_alias));
typedef halves loose_halves __attribute__((aligned(2), may_alias));
typedef floats Strands[STRANDS / LANES];
typedef floats Tile[TILE_ROWS][WIDE];

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

/* The fewest parts of `size` that hold `count`. */
INLINE int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

/* x86's intrinsics are avoided, because their header takes as long to compile as a kernel. */
#ifdef __F16C__
INLINE floats widen(const half *from) {
    floats x;
    __asm__("vcvtph2ps %1, %0" : "=v"(x) : "m"(*(const loose_halves *)from));
    return x;
}

INLINE void narrow(half *to, floats x) {
    __asm__("vcvtps2ph $0, %1, %0" : "=m"(*(loose_halves *)to) : "v"(x));
}
#elif defined(__aarch64__)
INLINE floats widen(const half *from) {
    floats x;
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(*(const loose_halves *)from));
    return x;
}

INLINE void narrow(half *to, floats x) {
    __asm__("fcvtn %0.4h, %1.4s" : "=w"(*(loose_halves *)to) : "w"(x));
}
#else
typedef _Float16 shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

INLINE floats widen(const half *from) {
    return __builtin_convertvector(*(const shorts *)from, floats);
}

INLINE void narrow(half *to, floats x) { *(shorts *)to = __builtin_convertvector(x, shorts); }
#endif

#if defined(__aarch64__) || defined(__FMA__)
#define FUSES 1
#else
#define FUSES 0
#endif

/* a * b + c, rounded once where the processor can. */
INLINE floats fused(floats a, floats b, floats c) {
#if defined(__aarch64__)
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
#elif !FUSES
    return a * b + c;
#elif defined(__clang__)
    UNROLL for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#elif LANES == 16
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4 /* the usual rounding */);
#elif LANES == 8
    return __builtin_ia32_vfmaddps256(a, b, c);
#else
    return __builtin_ia32_vfmaddps(a, b, c);
#endif
}

/* These four touch at most `count` numbers, at any alignment. */
INLINE floats load(const float *from, int64_t count) {
    if (count >= LANES) return *(const loose_floats *)from;
    float part[LANES] = {0};
    return *(const loose_floats *)memcpy(part, from, count * sizeof(float));
}

INLINE floats load_halves(const half *from, int64_t count) {
    half part[LANES] = {0};
    return widen(count >= LANES ? from : memcpy(part, from, count * sizeof(half)));
}

INLINE void store(float *to, int64_t count, floats x) {
    if (count >= LANES) *(loose_floats *)to = x;
    else memcpy(to, (floats[]){x}, count * sizeof(float));
}

INLINE void store_halves(half *to, int64_t count, floats x) {
    half part[LANES];
    narrow(count >= LANES ? to : part, x);
    if (count < LANES) memcpy(to, part, count * sizeof(half));
}

/* GCC would load a vector again for each use, which costs a loop that is bound by its loads. */
INLINE floats in_register(floats x) {
#ifdef __AVX__
    __asm__("" : "+v"(x));
#endif
    return x;
}

INLINE floats splat(float x) { return x - (floats){0}; }

INLINE floats where(ints condition, floats yes, floats no) {
    return (floats)((condition & (ints)yes) | (~condition & (ints)no));
}

INLINE floats larger(floats a, floats b) {
#ifdef __AVX__
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return where(a > b, a, b);
#endif
}

/* Lane i is lane picks[i] of a and b end to end. With constant picks, it is one instruction. */
INLINE floats shuffle(floats a, floats b, ints picks) {
#ifdef __clang__
    floats picked;
    UNROLL for (int i = 0; i < LANES; i++) picked[i] = (picks[i] < LANES ? a : b)[picks[i] % LANES];
    return picked;
#else
    return __builtin_shuffle(a, b, picks);
#endif
}

/* A literal, because GCC does not see through a copy of the widest vector from an array. */
INLINE ints lane_numbers(void) {
#if LANES == 16
    return (ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#elif LANES == 8
    return (ints){0, 1, 2, 3, 4, 5, 6, 7};
#else
    return (ints){0, 1, 2, 3};
#endif
}

INLINE float largest(floats x) {
    UNROLL for (int apart = LANES / 2; apart; apart /= 2)
        x = larger(x, shuffle(x, x, lane_numbers() ^ apart));
    return x[0];
}

INLINE float join(Strands strands) {
    UNROLL for (int apart = STRANDS / LANES / 2; apart; apart /= 2)
        UNROLL for (int v = 0; v < apart; v++) strands[v] += strands[v + apart];
    floats x = strands[0];
    UNROLL for (int apart = LANES / 2; apart; apart /= 2)
        x += shuffle(x, x, lane_numbers() ^ apart);
    return x[0];
}

INLINE float sum_of_squares(const float *x, int64_t size) {
    Strands squares = {0};
    for (int64_t i = 0; i < size; i += STRANDS)
        UNROLL for (int v = 0; v < STRANDS / LANES; v++) {
            floats each = load(x + i + v * LANES, most(size - i - v * LANES, 0));
            squares[v] = fused(each, each, squares[v]);
        }
    return join(squares);
}

/* Transposes each square of four lanes by four vectors. */
INLINE void transpose_fours(floats x[4]) {
    const ints lane = lane_numbers(), four = lane & ~3;
    const ints ones = four + (lane >> 1 & 1) + (lane & 1) * LANES;
    const ints twos = four + (lane & 1) + (lane >> 1 & 1) * LANES;
    floats a = shuffle(x[0], x[1], ones), b = shuffle(x[0], x[1], ones + 2);
    floats c = shuffle(x[2], x[3], ones), d = shuffle(x[2], x[3], ones + 2);
    x[0] = shuffle(a, c, twos), x[1] = shuffle(a, c, twos + 2);
    x[2] = shuffle(b, d, twos), x[3] = shuffle(b, d, twos + 2);
}

/* Swaps runs of `apart` lanes between the vectors that are as far apart. */
INLINE void swap_runs(floats x[LANES], int apart) {
    const ints lane = lane_numbers(), low = (lane & ~apart) + (((lane & apart) != 0) & LANES);
    UNROLL for (int pair = 0; pair < LANES / 2; pair++) {
        const int v = pair + pair / apart * apart;
        const floats a = x[v], b = x[v + apart];
        x[v] = shuffle(a, b, low), x[v + apart] = shuffle(a, b, low + apart);
    }
}

/* Lane j of vector i becomes lane i of vector j. */
INLINE void transpose(floats x[LANES]) {
    UNROLL for (int v = 0; v < LANES; v += 4) transpose_fours(x + v);
    if (LANES > 4) swap_runs(x, 4);
    if (LANES > 8) swap_runs(x, 8);
}

/* sums[r][v] += X * Y, where the number X depends on r and the vector Y on v. Only the shorter
 * side is held in registers meanwhile. */
#define ADD_PRODUCTS(sums, rows, vectors, X, Y)                         \
    do {                                                                \
        floats held[WIDE];                                              \
        if (rows < vectors) {                                           \
            UNROLL for (int r = 0; r < rows; r++) held[r] = splat(X);   \
            UNROLL for (int v = 0; v < vectors; v++) {                  \
                floats y_ = Y;                                          \
                UNROLL for (int r = 0; r < rows; r++)                   \
                    sums[r][v] = fused(held[r], y_, sums[r][v]);        \
            }                                                           \
        } else {                                                        \
            UNROLL for (int v = 0; v < vectors; v++) held[v] = Y;       \
            UNROLL for (int r = 0; r < rows; r++)                       \
                UNROLL for (int v = 0; v < vectors; v++)                \
                    sums[r][v] = fused(splat(X), held[v], sums[r][v]);  \
        }                                                               \
    } while (0)

/* 2^x for x <= 0, within 3e-7, and exactly 1 for 0. It is 0 below -63.5, so that no product with
 * it is a slow denormal. */
INLINE void exp2_negatives(int count, floats *x) {
    static const float terms[] = {0.00967151286f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};
    /* Adding it leaves round(x) + 64 in the low bits: as an exponent, 2^(round(x) - 63), or 0. */
    const float rounder = 0x1.8p23f + 64, lift = 0x1p63f;
    floats fractions[WIDE], sums[WIDE];
    UNROLL for (int v = 0; v < count; v++) {
        floats clamped = larger(splat(-64), x[v]); /* In this order, it keeps a NaN. */
        floats rounded = clamped + rounder;
        fractions[v] = clamped - (rounded - rounder), sums[v] = splat(0.00132647271f * lift);
        x[v] = (floats)((words)rounded << 23);
    }
    /* Side by side, since each step of one has to wait for the step before. */
    UNROLL for (int i = 0; i < 5; i++)
        UNROLL for (int v = 0; v < count; v++)
            sums[v] = fused(sums[v], fractions[v], splat(terms[i] * lift));
    UNROLL for (int v = 0; v < count; v++) x[v] *= sums[v];
}

INLINE floats exp2_negative(floats x) { return exp2_negatives(1, &x), x; }

INLINE floats silu(floats x) {
    floats small = exp2_negative(larger(x, -x) * (float)-M_LOG2E);
    return x * (where(x < 0, small, splat(1)) / (1 + small));
}
