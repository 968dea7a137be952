/* Large matrix products, and what is cheaper done to a tile of one while it is still in the cache. */
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>

#include "tiles.h"

typedef struct {
    long rows, columns, depth;
    long bf16; /* a and b are rounded to bfloat16, which needs HAS_BF16 */
    matrix a, b, bias, c; /* c = bias + a b. The bias has an address or no strides */
    matrix plus, times; /* are added to c, and multiply it; like `slopes`, only for columns that fill whole registers */
    matrix slopes; /* if given, c goes through GELU, whose derivative is put here */
    float *sums; /* if given, of each row of `a` */
} product;

enum { DEPTH = 384, SPAN = 384, BAND = 48 }; /* DEPTH by SPAN of b stays in the second cache, while bands of a go by */

/* The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7 of it. */
INLINE vec gelu(vec x, float *slope) {
    vec bell = power_of_two(x * x * (float)(-M_LOG2E / 2));
    vec t = 1 / (1 + (vec)((ints)x & 0x7fffffff) * (float)(.3275911 * M_SQRT1_2));
    vec tail = ((((.53070271f * t - .72657601f) * t + .71070687f) * t - .14224837f) * t + .1274148f) * t * bell;
    vec below = choose(x < 0, tail, 1 - tail);
    V(slope) = below + x * bell * (float)(M_2_SQRTPI * M_SQRT1_2 / 2);
    return x * below;
}

static void finish(const product *p, long top, long left, long rows, long columns) {
    matrix c = from(p->c, top, left), plus = from(p->plus, top, left), times = from(p->times, top, left);
    matrix slopes = from(p->slopes, top, left);
    for (long i = 0; i < rows; i++)
        for (long j = 0; j < columns; j += LANES) {
            vec own = V(c.at + i * c.down + j);
            if (plus.at) own += V(plus.at + i * plus.down + j);
            if (times.at) own *= V(times.at + i * times.down + j);
            V(c.at + i * c.down + j) = slopes.at ? gelu(own, slopes.at + i * slopes.down + j) : own;
        }
}

/* A part of a matrix that will soon be needed, and is handed out in runs. */
typedef struct { float *row; long down, rows, columns, column; } region;

INLINE region region_of(matrix m, long rows, long columns) {
    if (!m.at || rows <= 0 || columns <= 0) return (region){0};
    return m.across == 1 ? (region){m.at, m.down, rows, columns} : (region){m.at, m.across, columns, rows};
}

INLINE long runs_in(region r) { return r.rows * parts(r.columns, RUN); }

INLINE void prefetch_from(region *r, long count, prefetches *w) {
    for (; count > 0 && r->rows; count--) {
        queue_prefetch(w, r->row + r->column, 0, 1);
        if ((r->column += RUN) >= r->columns) r->column = 0, r->row += r->down, r->rows--;
    }
}

/* One tile, whose last register need not be full. */
static void any_tile(int paired, long rows, long columns, long depth, matrix a, float *panel, matrix start, matrix c,
                     prefetches *w) {
    float spare[ROWS * COLUMNS];
    matrix own = rows_of(spare, COLUMNS), b = rows_of(panel, COLUMNS);
    if (columns % LANES == 0) {
        (paired ? paired_strip : strip)(rows, columns, depth, a, b, start, c, w);
        return;
    }
    if (start.at) pack(rows, columns, start, spare, COLUMNS);
    (paired ? paired_strip : strip)(rows, columns, depth, a, b, start.at ? own : ZEROS, own, w);
    for (long i = 0; i < rows; i++) memcpy(c.at + i * c.down, spare + i * COLUMNS, columns * sizeof(float));
}

static void add_sums(long depth, long rows, float *band, int first, float *sums) {
    vec own[BAND / LANES] = {0};
    for (long k = 0; k < depth; k++)
        UNROLLED for (int i = 0; i < BAND / LANES; i++)
            if (i * LANES < rows) own[i] += V(band + k * BAND + i * LANES);
    for (long i = 0; i < rows; i++) sums[i] = own[i / LANES][i % LANES] + (first ? 0 : sums[i]);
}

/* Some rows and columns of c, and some of the depth. */
typedef struct { long top, rows, left, columns, k, depth; } box;

/* Each thread has a share of c, cut into jobs: band by band, then along the depth, then span by span. One that has
 * finished its own takes the others' next jobs, because cores seldom run equally fast. */
typedef struct {
    box whole;
    long deep, wide, bands, blocks; /* the size of a block of b, and how many there are of each */
    _Alignas(64) atomic_long next; /* job */
    atomic_long *done; /* for each band, how many of its jobs, which have to be done in order */
} share;

/* A share's job for one block of b and one band of a. It has no columns if there is no such job. */
static box job_of(const share *s, long block, long band) {
    box own = s->whole;
    long layers = parts(own.depth, s->deep);
    long top = band * BAND, left = block / layers * s->wide, k = block % layers * s->deep;
    return (box){own.top + top, least(BAND, own.rows - top), own.left + left, least(s->wide, own.columns - left),
                 k, least(s->deep, own.depth - k)};
}

static void pack_panels(const product *p, box job, float *panels) {
    for (long j = 0; j < job.columns; j += COLUMNS) {
        long columns = least(COLUMNS, job.columns - j);
        float *panel = panels + j * parts(job.depth, 1 + p->bf16);
        matrix b = from(p->b, job.k, job.left + j);
        if (!p->bf16 || b.across != 1 || columns % LANES)
            pack(job.depth, columns, b, panel, COLUMNS), b = rows_of(panel, COLUMNS);
        if (p->bf16) pair_rows(job.depth, columns, b, panel, COLUMNS);
    }
}

/* `panels` hold the job's block of b. Meanwhile `next_a` is asked for, and as much of `next_b` as there is time for. */
static void do_job(const product *p, box job, float *panels, float *band, region next_a, region *next_b) {
    matrix a = from(p->a, job.top, job.k), other = p->plus.at ? p->plus : p->times.at ? p->times : p->slopes;
    if (a.across != 1 || p->sums || (p->bf16 && job.depth % (2 * LANES)))
        pack(job.depth, job.rows, transposed(a), band, BAND), a = transposed(rows_of(band, BAND));
    if (p->sums && !job.left) add_sums(job.depth, job.rows, band, !job.k, p->sums + job.top);
    if (p->bf16)
        a = a.across == 1 ? pair_columns(job.rows, job.depth, a, band, DEPTH + LANES)
                          : transposed(pair_rows(job.depth, job.rows, transposed(a), band, BAND));
    long depth = parts(job.depth, 1 + p->bf16);
    int finishes = other.at && job.k + job.depth == p->depth;
    long of_a = least(2 * ROWS, parts(runs_in(next_a), parts(job.rows, ROWS) * parts(job.columns, COLUMNS)));
    prefetches w;
    for (long j = 0; j < job.columns; j += COLUMNS)
        for (long i = 0; i < job.rows; i += ROWS) {
            long rows = least(ROWS, job.rows - i), columns = least(COLUMNS, job.columns - j);
            long top = job.top + i, left = job.left + j;
            matrix c = from(p->c, top, left), start = job.k ? c : from(p->bias, top, left);
            matrix next_c = i + ROWS < job.rows        ? from(c, ROWS, 0)
                            : j + COLUMNS < job.columns ? from(c, -i, COLUMNS)
                                                        : from(c, ROWS, -j);
            w.count = 0, prefetch_from(next_b, 2 * ROWS, &w), prefetch_from(&next_a, of_a, &w);
            if (j % RUN == 0) { /* with AVX2, one run serves four tiles */
                if (finishes) queue_prefetch(&w, from(other, top, left).at, other.down, rows);
                queue_prefetch(&w, job.k ? next_c.at : c.at, c.down, ROWS); /* a tile that starts from c needs it first */
            }
            any_tile(p->bf16, rows, columns, depth, from(a, i, 0), panels + j * depth, start, c, &w);
            if (finishes) finish(p, top, left, rows, columns);
        }
}

/* Do what is left of a share. `held` is the job whose block of b is in `panels`. */
static void work_on(const product *p, share *s, float *panels, box *held) {
    region next_b = {0}, none = {0};
    for (long number; (number = s->next++) < s->blocks * s->bands;) {
        long block = number / s->bands, band = number % s->bands;
        box job = job_of(s, block, band), next = job_of(s, (number + 1) / s->bands, (number + 1) % s->bands);
        if (job.left != held->left || job.k != held->k) {
            pack_panels(p, job, panels);
            box then = job_of(s, block + 1, 0);
            *held = job, next_b = region_of(from(p->b, then.k, then.left), then.depth, then.columns);
        }
        while (s->done[band] < block) sched_yield();
        region next_a = next.columns > 0 ? region_of(from(p->a, next.top, next.k), next.rows, next.depth) : none;
        do_job(p, job, panels, panels + DEPTH * SPAN, next_a, s->bands - band <= 4 ? &next_b : &none);
        s->done[band] = block + 1;
    }
}

int multiply(int threads, const product *p) {
    long rows = p->rows, columns = p->columns, high = rows, wide = columns, count = 0, failed = 0;
    for (long across = 1; across <= threads; across++) { /* the shares that leave each the least to do and copy */
        long down = threads / across;
        long own_high = parts(rows, down * ROWS) * ROWS, own_wide = parts(columns, across * COLUMNS) * COLUMNS;
        own_high = least(own_high, rows), own_wide = least(own_wide, columns);
        if ((own_high + 32) * (own_wide + 16) < (high + 32) * (wide + 16)) high = own_high, wide = own_wide;
    }
    share shares[threads];
    atomic_long *done = calloc(threads * parts(high, BAND), sizeof *done);
    if (!done) return 1;
    for (long top = 0; top < rows; top += high)
        for (long left = 0; left < columns; left += wide, count++) {
            box whole = {top, least(high, rows - top), left, least(wide, columns - left), 0, p->depth};
            long layers = parts(p->depth, DEPTH << p->bf16), spans = parts(whole.columns, SPAN);
            long deep = parts(p->depth, layers * 2 * LANES) * 2 * LANES; /* which `pair_columns` can read in place */
            shares[count] = (share){whole, deep, parts(whole.columns, spans * COLUMNS) * COLUMNS,
                                    parts(whole.rows, BAND), layers * spans, 0, done + count * parts(high, BAND)};
        }
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        float *panels = floats(DEPTH * (SPAN + 2 * BAND)); /* and a band; each is packed in full before it is rounded */
        box held = {.left = -1};
        for (long i = 0; panels && i < count; i++)
            work_on(p, shares + (omp_get_thread_num() + i) % count, panels, &held);
        failed |= !panels;
        free(panels);
    }
    free(done);
    return failed;
}
