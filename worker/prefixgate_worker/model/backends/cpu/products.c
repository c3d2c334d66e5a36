/* Products with fixed weights, which are widened to float32 on their way into registers.
 *
 * Each output is one chain of multiply-adds over the inputs in order, whatever tile it is in.
 */

#include <stdbool.h>

#include "simd.h"
#include "threads.h"

#define PANEL (2 * LANES)      /* outputs whose weights lie together */
#define STRIP (WIDE * LANES)   /* outputs in a task */
#define TASK_ROWS (22 * TILE_ROWS)
#define AHEAD 4096 /* bytes of weights on their way from memory */

const int64_t lanes = LANES, strip_outputs = STRIP, fuses = FUSES;

enum { BFLOAT16, FLOAT16, FLOAT32 };

typedef struct {
    int64_t inputs, outputs, type;
    /* [panels, inputs, PANEL]. In bfloat16, outputs that are LANES apart share a 32-bit word. */
    const char *weights;
    const float *bias; /* padded to whole strips, like the weights */
} Matrix;

typedef struct {
    const Matrix *matrix;
    const float *x;
    float *out;
    int64_t rows, tasks_per_strip;
    bool adds;
} Job;

INLINE int64_t panel_row_bytes(int type) { return PANEL * (type == FLOAT32 ? 4 : 2); }

/* The first or the second vector of a panel's weights for one input. */
INLINE floats weights_at(int type, const char *row, int second) {
    if (type == FLOAT32) return ((const floats *)row)[second];
    if (type == FLOAT16) return widen((const half *)row + second * LANES);
    words both = *(const words *)row; /* bfloat16 is the top half of a float32. */
    return (floats)(second ? both & 0xffff0000 : both << 16);
}

INLINE void multiply_tile(int type, int rows, int vectors, const Job *job, int64_t row,
                          int64_t first, Tile tile) {
    const Matrix *m = job->matrix;
    const int64_t inputs = m->inputs, panel_bytes = inputs * panel_row_bytes(type);
    const char *w = m->weights + first / PANEL * panel_bytes;
    const float *x = job->x + row * inputs;
    Tile sums;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[r][v] = load(m->bias + first + v * LANES, LANES);

    for (int64_t i = 0; i < inputs; i++, w += panel_row_bytes(type)) {
        UNROLL for (int v = 0; v < vectors; v += 2)
            UNROLL for (int at = 0; at < panel_row_bytes(type); at += LINE)
                __builtin_prefetch(w + v / 2 * panel_bytes + at + AHEAD);
        ADD_PRODUCTS(sums, rows, vectors, x[r * inputs + i],
                     weights_at(type, w + v / 2 * panel_bytes, v % 2));
    }

    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) tile[r][v] = sums[r][v];
}

static void store_tile(const Job *job, int64_t row, int rows, int64_t first, int vectors,
                       Tile tile) {
    const int64_t outputs = job->matrix->outputs, width = least(outputs - first, vectors * LANES);
    for (int r = 0; r < rows; r++)
        for (int64_t i = 0; i < width; i += LANES) {
            float *to = job->out + (row + r) * outputs + first + i;
            floats before = job->adds ? load(to, width - i) : splat(0);
            store(to, width - i, before + tile[r][i / LANES]);
        }
}

INLINE void multiply_strip(int type, const Job *job, int64_t task) {
    const int64_t strip = task / job->tasks_per_strip;
    const int64_t start = task % job->tasks_per_strip * TASK_ROWS;
    const int64_t stop = least(start + TASK_ROWS, job->rows);
    for (int64_t row = start; row < stop; row += TILE_ROWS) {
        const int rows = least(stop - row, TILE_ROWS);
        const int vectors = rows <= TILE_ROWS / 2 ? WIDE : TILE_VECTORS;
        for (int64_t first = strip * STRIP; first < (strip + 1) * STRIP; first += vectors * LANES) {
            Tile tile;
            switch (rows) { /* With constant sizes, the sums stay in registers. */
            case 1: multiply_tile(type, 1, WIDE, job, row, first, tile); break;
            case 2: multiply_tile(type, 2, WIDE, job, row, first, tile); break;
            case 3: multiply_tile(type, 3, WIDE, job, row, first, tile); break;
            case 4: multiply_tile(type, 4, TILE_VECTORS, job, row, first, tile); break;
            case 5: multiply_tile(type, 5, TILE_VECTORS, job, row, first, tile); break;
            default: multiply_tile(type, 6, TILE_VECTORS, job, row, first, tile);
            }
            store_tile(job, row, rows, first, vectors, tile);
        }
    }
}

static void by_bfloat16(const void *job, int64_t task) { multiply_strip(BFLOAT16, job, task); }

static void by_float16(const void *job, int64_t task) { multiply_strip(FLOAT16, job, task); }

static void by_float32(const void *job, int64_t task) { multiply_strip(FLOAT32, job, task); }

static void run_product(Threads *threads, int64_t rows, const Operands *operands, bool adds) {
    static Work *const by_type[] = {by_bfloat16, by_float16, by_float32};
    const Matrix *m = operands->fixed;
    const Job job = {m, operands->x, operands->out, rows, (rows + TASK_ROWS - 1) / TASK_ROWS, adds};
    const int64_t num_strips = (m->outputs + STRIP - 1) / STRIP;
    threads->run(threads, by_type[m->type], &job, num_strips * job.tasks_per_strip);
}

void multiply(Threads *threads, int64_t rows, const Operands *operands) {
    run_product(threads, rows, operands, false);
}

void multiply_and_add(Threads *threads, int64_t rows, const Operands *operands) {
    run_product(threads, rows, operands, true);
}
