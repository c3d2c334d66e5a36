/* Paged attention in float32. HEADS, KV_HEADS and HEAD_SIZE are given to the compiler.
 *
 * Each lane of a vector is one query. Keys and values are then needed only a number at a time, so
 * they are read where they lie in the KV memory, and softmax never works across lanes.
 */

#include <float.h>
#include <math.h>
#include <string.h>

#include "simd.h"

#define GROUP (HEADS / KV_HEADS)
#define QKV_HEADS (HEADS + 2 * KV_HEADS)
#define MAX_VECTORS 3          /* of queries, in one task */
#define SUMS (REGISTERS / 4)   /* per vector of queries, that a product keeps in registers */
#define KEYS 32                /* taken at a time: their KV and scores stay in the first cache */
#define LINE 16                /* floats in a cache line */

const int64_t task_queries = MAX_VECTORS * LANES;

/* Some of one KV head's queries, numbered row * GROUP + head in the group, over some positions. */
typedef struct {
    int64_t first_query, num_queries;
    int64_t table; /* where the block table starts in Step.blocks */
    int64_t start, stop;
    int64_t part; /* which of each row's parts this is */
} Task;

/* One query's softmax over one task's positions, not yet divided by the total. */
typedef struct {
    float peak, total;
    float out[HEAD_SIZE];
} Part;

typedef struct {
    int64_t num_rows, num_tasks, num_slots, block_size, threads;
    const Task *tasks;
    const int64_t *blocks;
    const int64_t *starts;            /* [rows]: the earliest position that each sees */
    const int64_t *positions, *slots; /* [rows] */
    const int64_t *first_parts;       /* [rows + 1] */
    Part *parts;                      /* [first_parts[rows], HEADS] */
} Step;

/* How a layer turns products of queries and keys into scores. */
typedef struct {
    float scale, softcap; /* A cap of 0 is none. */
} Scoring;

typedef floats Row[MAX_VECTORS]; /* a number for each of a task's queries */

/* Rotates a row's queries and keys in place, and copies its keys and values to the KV memory. */
static void rotate_and_store(const Step *step, int64_t row, float *qkv, const float *rotations,
                             float *kv) {
    float *restrict heads = qkv + row * QKV_HEADS * HEAD_SIZE;
    for (int head = 0; rotations && head < HEADS + KV_HEADS; head++) {
        const float *restrict turn = rotations + row * HEAD_SIZE;
        float *x = heads + head * HEAD_SIZE;
        for (int d = 0; d < HEAD_SIZE; d += 2) {
            float real = x[d], imaginary = x[d + 1];
            x[d] = real * turn[d] - imaginary * turn[d + 1];
            x[d + 1] = real * turn[d + 1] + imaginary * turn[d];
        }
    }
    for (int plane = 0; plane < 2 * KV_HEADS; plane++)
        memcpy(kv + (plane * step->num_slots + step->slots[row]) * HEAD_SIZE,
               heads + (HEADS + plane) * HEAD_SIZE, HEAD_SIZE * sizeof(float));
}

/* Finds KEYS positions in a plane of the KV memory. Past the task's end they repeat its last one,
 * because an unwritten slot may hold a NaN, which no mask hides. */
static void locate(const Step *step, const Task *task, int64_t position, int64_t offsets[KEYS]) {
    if (position >= task->stop) position = task->stop - 1;
    const int64_t *block = step->blocks + task->table + position / step->block_size;
    int64_t within = position % step->block_size;
    for (int k = 0; k < KEYS; k++) {
        offsets[k] = (*block * step->block_size + within) * HEAD_SIZE;
        if (++position < task->stop && ++within == step->block_size) block++, within = 0;
    }
}

/* Scores SUMS keys, and meanwhile fetches as many `coming` ones from memory. */
INLINE void score(int vectors, const Row *q, const float *keys, const int64_t *offsets,
                  const int64_t *coming, Row *scores) {
    Row sums[SUMS] = {0};
    for (int k = 0; k < SUMS; k++)
        for (int d = 0; d < HEAD_SIZE; d += LINE) __builtin_prefetch(keys + coming[k] + d, 0, 2);
    for (int d = 0; d < HEAD_SIZE; d++)
        UNROLL for (int k = 0; k < SUMS; k++)
            UNROLL for (int v = 0; v < vectors; v++) sums[k][v] += keys[offsets[k] + d] * q[d][v];
    UNROLL for (int k = 0; k < SUMS; k++)
        UNROLL for (int v = 0; v < vectors; v++) scores[k][v] = sums[k][v];
}

/* out = out * decay + the weighted values, in `width` dimensions from those that are given. */
INLINE void weigh(int vectors, int width, const Row *weights, const Row decay, const float *values,
                  const int64_t *offsets, const int64_t *coming, Row *out) {
    Row sums[SUMS];
    UNROLL for (int d = 0; d < width; d++)
        UNROLL for (int v = 0; v < vectors; v++) sums[d][v] = out[d][v] * decay[v];
    for (int k = 0; k < KEYS; k++) {
        __builtin_prefetch(values + coming[k], 0, 2);
        UNROLL for (int d = 0; d < width; d++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[d][v] += values[offsets[k] + d] * weights[k][v];
    }
    UNROLL for (int d = 0; d < width; d++)
        UNROLL for (int v = 0; v < vectors; v++) out[d][v] = sums[d][v];
}

/* cap * tanh(x / cap) */
INLINE floats soften(floats x, float cap) {
    floats small = exp2_negative(larger(x, -x) * (-2 * (float)M_LOG2E / cap));
    return where(x < 0, splat(-cap), splat(cap)) * (1 - small) / (1 + small);
}

INLINE void run_task(int vectors, const Step *step, const Scoring *scoring, const Task *task,
                     int kv_head, const float *qkv, const float *kv) {
    const float *keys = kv + kv_head * step->num_slots * HEAD_SIZE;
    const float *values = keys + KV_HEADS * step->num_slots * HEAD_SIZE;
    /* Scores are in base 2. */
    const float scale = scoring->scale * M_LOG2E, cap = scoring->softcap * M_LOG2E;

    Row q[HEAD_SIZE] = {0}, out[HEAD_SIZE] = {0}, peak, total = {0};
    /* The positions that each query sees, those that all see, and the first that any sees. */
    ints earliest[MAX_VECTORS] = {0}, last[MAX_VECTORS] = {0};
    int64_t common_start = 0, common_last = task->stop - 1, start = task->stop;
    for (int i = 0; i < task->num_queries; i++) {
        int64_t query = task->first_query + i, row = query / GROUP;
        const float *x = qkv + (row * QKV_HEADS + kv_head * GROUP + query % GROUP) * HEAD_SIZE;
        for (int d = 0; d < HEAD_SIZE; d++) q[d][i / LANES][i % LANES] = x[d] * scale;
        int64_t position = step->positions[row], from = step->starts[row];
        if (from < task->start) from = task->start;
        earliest[i / LANES][i % LANES] = from;
        last[i / LANES][i % LANES] = position < task->stop ? position : task->stop - 1;
        if (position < common_last) common_last = position;
        if (from > common_start) common_start = from;
        if (from < start) start = from;
    }
    for (int v = 0; v < vectors; v++) peak[v] = splat(-FLT_MAX);

    int64_t offsets[KEYS], coming[KEYS];
    locate(step, task, start, coming);
    for (int64_t first = start; first < task->stop; first += KEYS) {
        memcpy(offsets, coming, sizeof offsets);
        locate(step, task, first + KEYS, coming);
        Row scores[KEYS], decay;
        for (int k = 0; k < KEYS; k += SUMS)
            score(vectors, q, keys, offsets + k, coming + k, scores + k);
        if (cap)
            for (int k = 0; k < KEYS; k++)
                for (int v = 0; v < vectors; v++) scores[k][v] = soften(scores[k][v], cap);
        if (first < common_start || first + KEYS - 1 > common_last)
            for (int k = 0; k < KEYS; k++)
                for (int v = 0; v < vectors; v++) {
                    int32_t position = first + k;
                    ints unseen = (earliest[v] > position) | (last[v] < position);
                    scores[k][v] = where(unseen, splat(-INFINITY), scores[k][v]);
                }

        Row before;
        UNROLL for (int v = 0; v < vectors; v++) before[v] = peak[v];
        for (int k = 0; k < KEYS; k++)
            UNROLL for (int v = 0; v < vectors; v++) peak[v] = larger(peak[v], scores[k][v]);
        UNROLL for (int v = 0; v < vectors; v++) {
            decay[v] = exp2_negative(before[v] - peak[v]);
            total[v] *= decay[v];
        }
        for (int k = 0; k < KEYS; k++)
            UNROLL for (int v = 0; v < vectors; v++)
                total[v] += scores[k][v] = exp2_negative(scores[k][v] - peak[v]);

        int d = 0;
        for (; d + SUMS <= HEAD_SIZE; d += SUMS)
            weigh(vectors, SUMS, scores, decay, values + d, offsets, coming, out + d);
        if (HEAD_SIZE % SUMS)
            weigh(vectors, HEAD_SIZE % SUMS, scores, decay, values + d, offsets, coming, out + d);
    }

    for (int i = 0; i < task->num_queries; i++) {
        int64_t query = task->first_query + i;
        int64_t index = step->first_parts[query / GROUP] + task->part;
        Part *part = step->parts + index * HEADS + kv_head * GROUP + query % GROUP;
        part->peak = peak[i / LANES][i % LANES];
        part->total = total[i / LANES][i % LANES];
        for (int d = 0; d < HEAD_SIZE; d++) part->out[d] = out[d][i / LANES][i % LANES];
    }
}

static void merge(const Step *step, const float *sinks, int64_t row, int head, float *outs) {
    const Part *parts = step->parts + step->first_parts[row] * HEADS + head;
    int64_t end = (step->first_parts[row + 1] - step->first_parts[row]) * HEADS;
    const float sink = sinks ? sinks[head] * (float)M_LOG2E : -FLT_MAX;
    float peak = sink, sum[HEAD_SIZE] = {0};
    for (int64_t i = 0; i < end; i += HEADS) peak = parts[i].peak > peak ? parts[i].peak : peak;
    float total = exp2_negative(splat(sink - peak))[0];
    for (int64_t i = 0; i < end; i += HEADS) {
        float weight = exp2_negative(splat(parts[i].peak - peak))[0];
        total += weight * parts[i].total;
        for (int d = 0; d < HEAD_SIZE; d++) sum[d] += weight * parts[i].out[d];
    }
    float *out = outs + (row * HEADS + head) * HEAD_SIZE;
    for (int d = 0; d < HEAD_SIZE; d++) out[d] = sum[d] / total;
}

/* qkv is [rows, QKV_HEADS, HEAD_SIZE], rotations is [rows, HEAD_SIZE / 2, cosine and sine] or
 * NULL, kv is a layer, [2, KV_HEADS, slots, HEAD_SIZE], and out is [rows, HEADS, HEAD_SIZE].
 * sinks is [HEADS] or NULL. */
void store_kv(const Step *step, float *qkv, const float *rotations, float *kv) {
    for (int64_t row = 0; row < step->num_rows; row++)
        rotate_and_store(step, row, qkv, rotations, kv);
}

void attend(const Step *step, float *qkv, const float *rotations, float *kv, float *out,
            float scale, float softcap, const float *sinks) {
    const Scoring scoring = {scale, softcap};
#pragma omp parallel num_threads(step->threads)
    {
#pragma omp for
        for (int64_t row = 0; row < step->num_rows; row++)
            rotate_and_store(step, row, qkv, rotations, kv);

#pragma omp for collapse(2) schedule(dynamic)
        for (int kv_head = 0; kv_head < KV_HEADS; kv_head++)
            for (int64_t i = 0; i < step->num_tasks; i++) {
                const Task *task = step->tasks + i;
                /* With `vectors` a constant, each call is compiled to loops of its own. */
                switch ((task->num_queries + LANES - 1) / LANES) {
                case 1: run_task(1, step, &scoring, task, kv_head, qkv, kv); break;
                case 2: run_task(2, step, &scoring, task, kv_head, qkv, kv); break;
                default: run_task(3, step, &scoring, task, kv_head, qkv, kv);
                }
            }

#pragma omp for collapse(2) nowait
        for (int64_t row = 0; row < step->num_rows; row++)
            for (int head = 0; head < HEADS; head++) merge(step, sinks, row, head, out);
    }
}
