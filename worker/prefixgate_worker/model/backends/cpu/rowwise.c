/* The norms and the MLP's gate, which take each row by itself. */

#include <math.h>

#include "simd.h"
#include "threads.h"

#define TASK_FLOATS 4096 /* Less than this is not worth another thread. */

/* A row has `width` numbers. Its first `count` parts, of `size` each, are normalised. */
typedef struct {
    int64_t width, count, size;
    const float *weights; /* [count, size] */
    double eps;
} Norm;

typedef struct {
    void (*on_row)(const Operands *, int64_t row);
    const Operands *operands;
    int64_t rows, task_rows;
} Job;

static void do_rows(const void *argument, int64_t task) {
    const Job *job = argument;
    const int64_t first = task * job->task_rows;
    for (int64_t row = first; row < least(first + job->task_rows, job->rows); row++)
        job->on_row(job->operands, row);
}

static void run_rows(Threads *threads, int64_t rows, int64_t width, const Operands *operands,
                     void on_row(const Operands *, int64_t)) {
    const Job job = {on_row, operands, rows, most(TASK_FLOATS / width, 1)};
    threads->run(threads, do_rows, &job, parts_of(rows, job.task_rows));
}

static void normalize_row(const Operands *operands, int64_t row) {
    const Norm *norm = operands->fixed;
    const int64_t size = norm->size;
    for (int64_t first = 0; first < norm->count * size; first += size) {
        const float *x = operands->x + row * norm->width + first, *weights = norm->weights + first;
        const float scale = 1 / sqrtf(sum_of_squares(x, size) / size + (float)norm->eps);
        float *out = operands->out + row * norm->width + first;
        for (int64_t i = 0; i < size; i += LANES)
            store(out + i, size - i, load(x + i, size - i) * scale * load(weights + i, size - i));
    }
}

void rms_norm(Threads *threads, int64_t rows, const Operands *operands) {
    run_rows(threads, rows, ((const Norm *)operands->fixed)->width, operands, normalize_row);
}

static void gate_row(const Operands *operands, int64_t row) {
    const int64_t size = (intptr_t)operands->fixed;
    const float *x = operands->x + 2 * row * size;
    float *out = operands->out + row * size;
    for (int64_t i = 0; i < size; i += LANES) {
        floats gate = load(x + i, size - i), up = load(x + size + i, size - i);
        store(out + i, size - i, silu(gate) * up);
    }
}

/* x is [rows, 2, size], and `fixed` is the size itself. */
void silu_gate(Threads *threads, int64_t rows, const Operands *operands) {
    run_rows(threads, rows, (intptr_t)operands->fixed, operands, gate_row);
}
