/* What the kernels share. They are for x86-64, and nn/backends/kernels compiles them for the processor that it runs on.
 *
 * The order of every sum is fixed, so the results do not depend on the number of threads. The entry points take that
 * number and a description of the work, and give 1 if memory ran out. */
#pragma once
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 }; /* a tile's row is VECTORS registers of LANES numbers */
#define ALONG_DEPTH _Pragma("GCC unroll 2")
#elif defined(__AVX2__) && defined(__FMA__)
enum { LANES = 8, VECTORS = 2 };
#define ALONG_DEPTH _Pragma("GCC unroll 4")
#else
#error "this processor has neither AVX2 nor AVX-512"
#endif
enum { ROWS = 6, COLUMNS = LANES * VECTORS };

#ifdef __AVX512F__ /* `higher` may drop a NaN, which then shows in the difference from it */
#define higher _mm512_max_ps
#define stream_store _mm512_stream_ps
#else
#define higher _mm256_max_ps
#define stream_store _mm256_stream_ps
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef short shorts __attribute__((vector_size(4 * LANES)));
typedef struct { float *at; long down, across; } matrix; /* the strides from row to row, and column to column */

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define V(address) (*(vec *)(address))

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long parts(long whole, long size) { return (whole + size - 1) / size; }
INLINE vec all(float value) { return value - (vec){0}; } /* which compiles to a broadcast, and keeps every bit */
INLINE vec choose(ints mask, vec yes, vec no) { return (vec)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE matrix from(matrix m, long row, long column) { m.at += row * m.down + column * m.across; return m; }
INLINE matrix rows_of(float *at, long down) { return (matrix){at, down, 1}; }
INLINE matrix transposed(matrix m) { return (matrix){m.at, m.across, m.down}; }
static float *floats(long count) { return aligned_alloc(64, 64 * parts(count, 16)); }

INLINE ints lane_numbers(void) {
    ints numbers;
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

/* 2 to the power of x <= 0, within 2e-7 of it. Under 2^-100 it is 0, which keeps slow subnormal numbers away. */
INLINE vec power_of_two(vec x) {
    vec rounded = x + 12582912.f, whole = rounded - 12582912.f, rest = x - whole; /* 1.5 * 2^23 holds no fraction */
    vec sum = (.0013264736f * rest + .0096715158f) * rest + .055507338f;
    sum = ((sum * rest + .24022242f) * rest + .69314698f) * rest + 1;
#ifdef __AVX512F__
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, all(-100), _CMP_NLT_UQ), sum, whole);
#else
    return choose(x < -100, all(0), sum * (vec)(((ints)rounded + 127) << 23));
#endif
}

INLINE float total(vec values) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) values += __builtin_shuffle(values, lane_numbers() ^ half);
    return values[0];
}
