/* Layer normalisation and cross-entropy, each with its gradient, in one visit to each row. */
#include "vectors.h"

#define ALONG(j, width) for (long j = 0; j < (width); j += LANES)

typedef struct {
    long rows, width; /* which fills whole registers */
    long group; /* of rows, which one thread takes */
    double epsilon;
    float *given, *gain, *shift, *normed;
    float *moments; /* (rows, 2): the mean, and one over the deviation */
    float *to_normed; /* its gradient, which becomes that of `given` */
    float *around; /* the gradient that reaches `given` by another way, and is added */
    float *to_weights; /* (groups, 2, width), zeros at first: each group's part of the gain's and shift's gradients */
} norm;

static void normalise_row(norm n, long row) {
    float *given = n.given + row * n.width, *normed = n.normed + row * n.width;
    vec sum = all(0), squares = all(0);
    ALONG(j, n.width) sum += V(given + j), __builtin_prefetch(given + 2 * n.width + j);
    float mean = total(sum) / n.width;
    ALONG(j, n.width) {
        squares += (V(given + j) - mean) * (V(given + j) - mean);
        __builtin_prefetch(normed + 2 * n.width + j);
    }
    float scale = 1 / sqrtf(total(squares) / n.width + n.epsilon);
    ALONG(j, n.width) V(normed + j) = (V(given + j) - mean) * scale * V(n.gain + j) + V(n.shift + j);
    n.moments[2 * row] = mean, n.moments[2 * row + 1] = scale;
}

static void normalise_row_back(norm n, long row) {
    long at = row * n.width;
    float *to_gain = n.to_weights + row / n.group * 2 * n.width, *to_shift = to_gain + n.width;
    float mean = n.moments[2 * row], scale = n.moments[2 * row + 1];
    vec sum = all(0), along = all(0);
    ALONG(j, n.width) {
        vec unit = (V(n.given + at + j) - mean) * scale, upstream = V(n.to_normed + at + j);
        V(to_gain + j) += upstream * unit, V(to_shift + j) += upstream;
        sum += upstream * V(n.gain + j), along += upstream * V(n.gain + j) * unit;
        __builtin_prefetch(n.given + at + 2 * n.width + j), __builtin_prefetch(n.to_normed + at + 2 * n.width + j);
    }
    float common = total(sum) / n.width, slope = total(along) / n.width * scale;
    ALONG(j, n.width) {
        vec to_unit = V(n.to_normed + at + j) * V(n.gain + j) - common - (V(n.given + at + j) - mean) * slope;
        V(n.to_normed + at + j) = to_unit * scale + V(n.around + at + j);
        __builtin_prefetch(n.around + at + 2 * n.width + j);
    }
}

/* Fills `normed` and `moments`; or with `to_normed` given, the other gradients. */
int normalise(int threads, const norm *n) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long first = 0; first < n->rows; first += n->group)
        for (long row = first; row < least(first + n->group, n->rows); row++)
            (n->to_normed ? normalise_row_back : normalise_row)(*n, row);
    return 0;
}

typedef struct {
    long rows, classes, down; /* rows are `down` apart, with room to fill whole registers */
    long ignored; /* a target that has no loss */
    float *logits; /* which become their own gradient */
    long *targets;
    float *losses;
} choices;

static float row_loss(float *logits, long classes, long target) {
    for (long j = classes; j % LANES; j++) logits[j] = -INFINITY;
    vec tops = all(-INFINITY), sums = all(0);
    ALONG(j, classes) tops = higher(V(logits + j), tops);
    float top = tops[0], wanted = logits[target];
    UNROLLED for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    ALONG(j, classes) {
        sums += V(logits + j) = power_of_two((V(logits + j) - top) * (float)M_LOG2E);
        __builtin_prefetch(logits + classes + j);
    }
    float sum = total(sums);
    ALONG(j, classes) V(logits + j) *= 1 / sum;
    logits[target] -= 1;
    return top - wanted + logf(sum);
}

int cross_entropy(int threads, const choices *c) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 64)
    for (long row = 0; row < c->rows; row++) {
        float *logits = c->logits + row * c->down;
        if (c->targets[row] == c->ignored) c->losses[row] = 0, memset(logits, 0, c->classes * sizeof(float));
        else c->losses[row] = row_loss(logits, c->classes, c->targets[row]);
    }
    return 0;
}
