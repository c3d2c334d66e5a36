/* Paged attention in float32.
 *
 * A context is cut at the multiples of SEGMENT. Each query has a softmax of its own over each
 * segment, and those parts are folded in order. So a query's arithmetic is the same in a prefill
 * and in a decode, alone or beside others, and on whichever thread.
 */

#include <float.h>
#include <math.h>
#include <stdbool.h>

#include "attention.h"
#include "segment.h"
#include "threads.h"

#define STORED_ROWS 8 /* in a task that stores KV */

static void rotate(float *head, const float *turns) {
    const ints lane = lane_numbers();
    for (int v = 0; v < HEAD_VECTORS; v++) {
        floats x = head_vector(head, v), swapped = shuffle(x, x, lane ^ 1);
        floats turn = head_vector(turns, v);
        floats cosine = shuffle(turn, turn, lane & ~1), sine = shuffle(turn, turn, lane | 1);
        floats crossed = where((lane & 1) == 0, -swapped, swapped) * sine;
        store(head + v * LANES, from_vector(v), fused(x, cosine, crossed));
    }
}

/* A row that must not see a position still multiplies its value, by 0. So a value that is not
 * finite, as after an overflow, moves its fault to the key, which a mask does hide. */
static void contain_fault(Stored *key, Stored *value) {
    Strands zeros = {0};
    for (int v = 0; v < HEAD_VECTORS; v++) zeros[0] += stored_vector(value, v) * 0;
    if (join(zeros) == 0) return;
    STORE_STORED(key, 1, splat(NAN));
    memset(value, 0, HEAD_SIZE * sizeof(Stored));
}

/* Rotates queries and keys in place, and copies keys and values to the KV memory. */
static void rotate_and_store(const void *argument, int64_t task) {
    const Job *job = argument;
    const Step *step = job->step;
    const int64_t first = task * STORED_ROWS;
    for (int64_t row = first; row < least(first + STORED_ROWS, job->rows); row++) {
        float *heads = job->qkv + row * QKV_HEADS * HEAD_SIZE;
        for (int head = 0; job->rotations && head < HEADS + KV_HEADS; head++)
            rotate(heads + head * HEAD_SIZE, job->rotations + row * HEAD_SIZE);
        Stored *slot = job->layer->kv + step->slots[row] * HEAD_SIZE;
        const int64_t plane = step->num_slots * HEAD_SIZE;
        for (int head = 0; head < 2 * KV_HEADS; head++)
            for (int v = 0; v < HEAD_VECTORS; v++)
                STORE_STORED(slot + head * plane + v * LANES, from_vector(v),
                             head_vector(heads + (HEADS + head) * HEAD_SIZE, v));
        for (int head = 0; head < KV_HEADS; head++)
            contain_fault(slot + head * plane, slot + (KV_HEADS + head) * plane);
    }
}

/* A Part in registers. */
typedef struct {
    float peak, total;
    floats out[HEAD_VECTORS];
} Sum;

INLINE void fold(Sum *sum, const Part *part) {
    const float peak = part->peak > sum->peak ? part->peak : sum->peak;
    const floats fades = exp2_negative((floats){sum->peak, part->peak} - peak);
    sum->peak = peak, sum->total = sum->total * fades[0] + part->total * fades[1];
    UNROLL for (int v = 0; v < HEAD_VECTORS; v++)
        sum->out[v] = fused(head_vector(part->out, v), splat(fades[1]), sum->out[v] * fades[0]);
}

/* Folds a wave's parts of one row and KV head into those of the waves before. */
static void fold_wave(const void *argument, int64_t number) {
    const Job *job = argument;
    const Step *step = job->step;
    const int64_t row = number % job->rows, kv_head = number / job->rows;
    const int64_t base = job->wave * step->wave_segments;
    const int64_t first = most(step->starts[row] / SEGMENT - base, 0);
    const int64_t end = least(step->positions[row] / SEGMENT + 1 - base, step->wave_segments);
    const bool is_last = job->wave == step->num_waves - 1;
    const float *sinks = job->layer->sinks;
    for (int head = kv_head * GROUP; head < (kv_head + 1) * GROUP; head++) {
        Part *earlier = part_of(step, row, 0, head);
        /* A sink is as a key with no value. */
        Sum sum = {sinks ? sinks[head] * (float)M_LOG2E : -FLT_MAX, sinks ? 1 : 0, {{0}}};
        if (job->wave) {
            sum.peak = earlier->peak, sum.total = earlier->total;
            UNROLL for (int v = 0; v < HEAD_VECTORS; v++) sum.out[v] = head_vector(earlier->out, v);
        }
        for (int64_t i = first; i < end; i++) fold(&sum, part_of(step, row, 1 + i, head));
        if (!is_last) earlier->peak = sum.peak, earlier->total = sum.total;
        float *out = is_last ? job->out + (row * HEADS + head) * HEAD_SIZE : earlier->out;
        UNROLL for (int v = 0; v < HEAD_VECTORS; v++)
            store(out + v * LANES, from_vector(v), is_last ? sum.out[v] / sum.total : sum.out[v]);
    }
}

static Job job_of(const Operands *o, int64_t rows) {
    return (Job){o->step, o->fixed, o->x, o->out, o->rotations, rows, 0};
}

void store_kv(Threads *threads, int64_t rows, const Operands *operands) {
    const Job job = job_of(operands, rows);
    threads->run(threads, rotate_and_store, &job, parts_of(rows, STORED_ROWS));
}

void attend(Threads *threads, int64_t rows, const Operands *operands) {
    store_kv(threads, rows, operands);
    Job job = job_of(operands, rows);
    for (; job.wave < job.step->num_waves; job.wave++) {
        threads->run(threads, attend_segment, &job, tasks_per_head(&job) * KV_HEADS);
        threads->run(threads, fold_wave, &job, rows * KV_HEADS);
    }
}
