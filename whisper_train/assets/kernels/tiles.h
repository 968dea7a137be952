/* Products that are small enough for the caches, and the copies that feed them. */
#pragma once
#include "vectors.h"

/* A `paired` operand has two bfloat16 in the place of each float: neighbours along the depth, which they halve. */
#ifdef __AVX512BF16__
enum { HAS_BF16 = 1 };
INLINE vec add_pairs(vec sums, vec a, vec b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }
INLINE vec narrow(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }
#else
enum { HAS_BF16 = 0 };
#define add_pairs(sums, a, b) (sums)
#define narrow(first, second) (first)
#endif

/* Runs of memory that will soon be needed. Tiles ask for them bit by bit, the last first, so that memory works while
 * they do. An address may be a wrong one: it is never read. */
enum { RUN = 64, MAX_PREFETCHES = 1024 };
typedef struct { long count; float *runs[MAX_PREFETCHES]; } prefetches;

INLINE void queue_prefetch(prefetches *w, float *first, long down, long count) {
    for (long i = least(count, MAX_PREFETCHES - w->count) - 1; i >= 0; i--) w->runs[w->count++] = first + i * down;
}

typedef vec tile_sums[ROWS][VECTORS]; /* which stay in registers; the first `rows` by `vectors` are used */

/* `start` may have no address, for zeros. */
INLINE void load_tile(int rows, int vectors, matrix start, tile_sums sums) {
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++)
            sums[i][j] = start.at ? V(start.at + i * start.down + j * LANES) : all(0);
}

INLINE void add_to_tile(int paired, int rows, int vectors, long depth, matrix a, matrix b, tile_sums sums) {
    ALONG_DEPTH for (long k = 0; k < depth; k++, a.at += a.across, b.at += b.down) {
        vec row[VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) row[j] = V(b.at + j * LANES);
        UNROLLED for (int i = 0; i < rows; i++)
            UNROLLED for (int j = 0; j < vectors; j++) {
                vec own = all(a.at[i * a.down]);
                if (paired) sums[i][j] = add_pairs(sums[i][j], own, row[j]);
                else sums[i][j] += own * row[j];
                __asm__ volatile("" : "+v"(sums[i][j])); /* or gcc loads all of a's first, and runs out of registers */
            }
    }
}

INLINE void store_tile(int rows, int vectors, tile_sums sums, matrix c) {
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) V(c.at + i * c.down + j * LANES) = sums[i][j];
}

/* c = start + a b */
INLINE void tile(int paired, int rows, int vectors, long depth, matrix a, matrix b, matrix start, matrix c,
                 prefetches *w) {
    tile_sums sums;
    load_tile(rows, vectors, start, sums);
    long k = 0, queued = w->count;
    for (; rows == ROWS && queued && k + 8 <= depth; k += 8) { /* the few short tiles are not worth compiling twice */
        float *run = w->runs[--queued];
        UNROLLED for (int j = 0; j < RUN; j += 16) __builtin_prefetch(run + j, 0, 2);
        add_to_tile(paired, rows, vectors, 8, from(a, 0, k), from(b, k, 0), sums);
    }
    w->count = queued;
    add_to_tile(paired, rows, vectors, depth - k, from(a, 0, k), from(b, k, 0), sums);
    store_tile(rows, vectors, sums, c);
}

static const matrix ZEROS = {0};

/* c = start + a b for any rows, and up to COLUMNS columns that fill whole registers. Only `a` may be transposed. */
INLINE void tiles(int paired, long rows, long columns, long depth, matrix a, matrix b, matrix start, matrix c,
                  prefetches *w) {
#define TILE(r, v) case r * 8 + v: if (v <= VECTORS) tile(paired, r, v, depth, a, b, start, c, w); break;
#define TILES(r) TILE(r, 1) TILE(r, 2) TILE(r, 3) TILE(r, 4)
    for (; rows > 0; rows -= ROWS, a.at += ROWS * a.down, c.at += ROWS * c.down) {
        switch (least(rows, ROWS) * 8 + parts(columns, LANES)) { TILES(1) TILES(2) TILES(3) TILES(4) TILES(5) TILES(6) }
        if (start.at) start.at += ROWS * start.down;
    }
}

static void __attribute__((noinline))
strip(long rows, long columns, long depth, matrix a, matrix b, matrix start, matrix c, prefetches *w) {
    tiles(0, rows, columns, depth, a, b, start, c, w);
}

static void __attribute__((noinline))
paired_strip(long rows, long columns, long depth, matrix a, matrix b, matrix start, matrix c, prefetches *w) {
    tiles(HAS_BF16, rows, columns, depth, a, b, start, c, w);
}

INLINE void transpose(vec block[LANES]) {
    ints low = (lane_numbers() >> 1) + (lane_numbers() & 1) * LANES;
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        vec mixed[LANES];
        UNROLLED for (int i = 0; i < LANES; i++)
            mixed[i] = __builtin_shuffle(block[i / 2], block[(i + LANES) / 2], low + i % 2 * LANES / 2);
        UNROLLED for (int i = 0; i < LANES; i++) block[i] = mixed[i];
    }
}

/* Copy `source` into rows that are `down` apart, each filled up to whole registers with zeros. */
static void pack(long rows, long columns, matrix source, float *target, long down) {
    long whole = columns / LANES * LANES, done = 0;
    if (source.across == 1)
        for (; done < rows; done++)
            for (long j = 0; j < whole; j += LANES) {
                __builtin_prefetch(from(source, done + 12, j).at);
                V(target + done * down + j) = V(from(source, done, j).at);
            }
    else if (source.down == 1) {
        done = rows / LANES * LANES;
        for (long j = 0; j < whole; j += LANES)
            for (long i = 0; i < done; i += LANES) {
                vec block[LANES];
                UNROLLED for (int k = 0; k < LANES; k++) block[k] = V(from(source, i, j + k).at);
                transpose(block);
                UNROLLED for (int k = 0; k < LANES; k++) V(target + (i + k) * down + j) = block[k];
            }
    }
    for (long i = whole == columns ? done : 0; i < rows; i++)
        for (long j = i < done ? whole : 0; j < parts(columns, LANES) * LANES; j++)
            target[i * down + j] = j < columns ? *from(source, i, j).at : 0;
}

/* Round `source` to bfloat16, with its rows paired, into rows that are `down` apart. Beyond an odd count lie zeros. It
 * is read in whole registers. */
static matrix pair_rows(long rows, long columns, matrix source, float *target, long down) {
    shorts interleaved = (shorts)(lane_numbers() * 0x10001 + (LANES << 16));
    for (long i = 0; i < rows; i += 2)
        for (long j = 0; j < columns; j += LANES) {
            vec second = i + 1 < rows ? V(from(source, i + 1, j).at) : all(0);
            shorts both = (shorts)narrow(V(from(source, i, j).at), second);
            V(target + i / 2 * down + j) = (vec)__builtin_shuffle(both, interleaved);
        }
    return rows_of(target, down);
}

/* As `pair_rows`, with the columns paired. It is read two registers at a time. */
static matrix pair_columns(long rows, long columns, matrix source, float *target, long down) {
    for (long i = 0; i < rows; i++)
        for (int j = 0; j < columns; j += 2 * LANES) {
            float *at = from(source, i, j).at;
            vec first = choose(lane_numbers() + j < (int)columns, V(at), all(0));
            vec second = choose(lane_numbers() + j + LANES < (int)columns, V(at + LANES), all(0));
            V(target + i * down + j / 2) = narrow(first, second);
        }
    return rows_of(target, down);
}
