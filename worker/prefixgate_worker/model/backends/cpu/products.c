/* Products with fixed weights, which are widened to float32 on their way into registers.
 *
 * Each output is one chain of multiply-adds over the inputs in order, whatever tile it is in.
 */

#include <stdbool.h>

#include "simd.h"
#include "threads.h"

/* A strip is the outputs whose weights lie together. A tile's sums stay in registers: those of up
 * to ROWS rows in VECTORS vectors of a strip, or of up to FEW_ROWS rows in all of it. */
#if LANES == 16 /* Narrow strips divide a small matrix evenly among threads. */
enum { STRIP_VECTORS = 2, ROWS = 8, VECTORS = 2 };
#else
enum { STRIP_VECTORS = WIDE, ROWS = TILE_ROWS, VECTORS = TILE_VECTORS };
#endif
#define FEW_ROWS 3
#define STRIP (STRIP_VECTORS * LANES)
#define TASK_ROWS 144
#define AHEAD 6144 /* bytes of weights on their way from memory, at least */

const int64_t lanes = LANES, strip_outputs = STRIP, fuses = FUSES;

enum { BFLOAT16, FLOAT16, FLOAT32 };

typedef struct {
    int64_t inputs, outputs, type;
    /* [strips, inputs, STRIP]. In bfloat16, outputs that are LANES apart share a 32-bit word. */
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

/* Weights that a tile fetches from memory for later tiles: `pace` more bytes for each input. */
typedef struct {
    const char *next;
    int64_t pace;
} Fetch;

INLINE int64_t weight_bytes(int type) { return type == FLOAT32 ? 4 : 2; }

/* Vector `v` of one input's weights. */
INLINE floats weights_at(int type, const char *weights, int v) {
    if (type == FLOAT32) return ((const floats *)weights)[v];
    if (type == FLOAT16) return widen((const half *)weights + v * LANES);
    words both = ((const words *)weights)[v / 2]; /* bfloat16 is the top half of a float32. */
    return (floats)(v % 2 ? both & 0xffff0000 : both << 16);
}

INLINE int vectors_for(int rows) { return rows <= FEW_ROWS ? STRIP_VECTORS : VECTORS; }

INLINE void put(const Job *job, float *to, int64_t count, floats sums) {
    store(to, count, (job->adds ? load(to, count) : splat(0)) + sums);
}

/* Stores a tile that reaches past the matrix's last output. It has `width` outputs, or none. */
static void put_edge(const Job *job, float *out, int rows, int64_t width, floats tile[][WIDE]) {
    for (int r = 0; r < rows; r++)
        for (int64_t i = 0; i < width; i += LANES)
            put(job, out + r * job->matrix->outputs + i, width - i, tile[r][i / LANES]);
}

INLINE void multiply_tile(int type, int rows, const Job *job, int64_t row, int64_t first,
                          Fetch fetch) {
    const Matrix *m = job->matrix;
    const int vectors = vectors_for(rows);
    const int64_t inputs = m->inputs, outputs = m->outputs;
    const int64_t column = first % STRIP, bytes = weight_bytes(type);
    const char *w = m->weights + ((first - column) * inputs + column) * bytes;
    const float *x = job->x + row * inputs;
    floats sums[ROWS][WIDE];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            sums[r][v] = load(m->bias + first + v * LANES, LANES);

    IN_TWOS for (int64_t i = 0; i < inputs; i++, w += STRIP * bytes, fetch.next += fetch.pace) {
        UNROLL for (int at = 0; at < vectors * LANES * bytes; at += LINE)
            __builtin_prefetch(fetch.next + at);
        ADD_PRODUCTS(sums, rows, vectors, x[r * inputs + i], weights_at(type, w, v));
    }

    float *out = job->out + row * outputs + first;
    if (first + vectors * LANES <= outputs) {
        const Job copy = *job; /* which the stores cannot change */
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++)
                put(&copy, out + r * outputs + v * LANES, LANES, sums[r][v]);
    } else {
        floats tile[ROWS][WIDE]; /* A pointer to `sums` would take them out of the registers. */
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++) tile[r][v] = sums[r][v];
        put_edge(job, out, rows, outputs - first, tile);
    }
}

/* With constant sizes, the sums stay in registers. */
#define TILE_OF(n) \
    case n: if (n <= ROWS) multiply_tile(type, n, job, row, first, fetch); break

/* Only a strip's first tile has to wait for memory. So each tile fetches an equal part of the
 * weights that come next, and memory works for as long as the arithmetic does. */
INLINE void multiply_strip(int type, const Job *job, int64_t task) {
    const int64_t strip = task / job->tasks_per_strip, inputs = job->matrix->inputs;
    const int64_t start = task % job->tasks_per_strip * TASK_ROWS;
    const int count = least(job->rows - start, TASK_ROWS), num_groups = parts_of(count, ROWS);
    /* A short last group is slow, unless it can take more vectors than the others. */
    const int group = VECTORS == STRIP_VECTORS ? parts_of(count, num_groups) : ROWS;
    const int num_tiles = (num_groups - 1) * (STRIP_VECTORS / VECTORS) +
                          STRIP_VECTORS / vectors_for(count - (num_groups - 1) * group);
    const int64_t bytes = STRIP * weight_bytes(type), pace = parts_of(bytes, num_tiles);
    Fetch fetch = {job->matrix->weights + ((strip + 1) * bytes - pace) * inputs + AHEAD, pace};
    for (int64_t row = start; row < start + count; row += group) {
        const int rows = least(start + count - row, group), width = vectors_for(rows) * LANES;
        for (int64_t first = strip * STRIP; first < (strip + 1) * STRIP; first += width) {
            switch (rows) {
                TILE_OF(1); TILE_OF(2); TILE_OF(3); TILE_OF(4);
                TILE_OF(5); TILE_OF(6); TILE_OF(7); TILE_OF(8);
            }
            fetch.next += pace * inputs;
        }
    }
}

static void by_bfloat16(const void *job, int64_t task) { multiply_strip(BFLOAT16, job, task); }

static void by_float16(const void *job, int64_t task) { multiply_strip(FLOAT16, job, task); }

static void by_float32(const void *job, int64_t task) { multiply_strip(FLOAT32, job, task); }

static void run_product(Threads *threads, int64_t rows, const Operands *operands, bool adds) {
    static Work *const by_type[] = {by_bfloat16, by_float16, by_float32};
    const Matrix *m = operands->fixed;
    const Job job = {m, operands->x, operands->out, rows, parts_of(rows, TASK_ROWS), adds};
    const int64_t num_strips = parts_of(m->outputs, STRIP);
    threads->run(threads, by_type[m->type], &job, num_strips * job.tasks_per_strip);
}

void multiply(Threads *threads, int64_t rows, const Operands *operands) {
    run_product(threads, rows, operands, false);
}

void multiply_and_add(Threads *threads, int64_t rows, const Operands *operands) {
    run_product(threads, rows, operands, true);
}
