/* What attention works on. The compiler is given HEADS, KV_HEADS, HEAD_SIZE, KV_BYTES, SEGMENT and
 * TASK_QUERIES. */

#pragma once

#include "simd.h"

#define GROUP (HEADS / KV_HEADS)
#define QKV_HEADS (HEADS + 2 * KV_HEADS)
#define HEAD_VECTORS ((HEAD_SIZE + LANES - 1) / LANES)

#if KV_BYTES == 2
typedef half Stored;
#define LOAD_STORED load_halves
#define STORE_STORED store_halves
#else
typedef float Stored;
#define LOAD_STORED load
#define STORE_STORED store
#endif

/* Some of one KV head's queries, numbered row * GROUP + head in the group, over positions that lie
 * in one segment. */
typedef struct {
    int64_t first_query, num_queries;
    int64_t table; /* where the block table starts in Step.blocks */
    int64_t start, stop;
} Task;

/* One query's softmax over some positions, not yet divided by the total. */
typedef struct {
    float peak, total;
    float out[HEAD_SIZE];
} Part;

/* A wave is as many segments as there is room for the parts of. */
typedef struct {
    int64_t num_slots, block_size, num_waves, wave_segments;
    Part *parts; /* [rows, 1 + wave_segments, HEADS]; the first has all earlier waves */
    const Task *tasks;
    const int64_t *first_tasks; /* [num_waves + 1] */
    const int64_t *blocks;
    const int64_t *starts;            /* [rows]: the earliest position that each sees */
    const int64_t *positions, *slots; /* [rows] */
} Step;

typedef struct {
    Stored *kv;            /* [2, KV_HEADS, slots, HEAD_SIZE] */
    const float *sinks;    /* [HEADS], or NULL */
    double scale, softcap; /* A cap of 0 is none. */
} Layer;

typedef struct {
    const Step *step;
    const Layer *layer;
    float *qkv, *out; /* [rows, QKV_HEADS, HEAD_SIZE] and [rows, HEADS, HEAD_SIZE] */
    const float *rotations; /* [rows, HEAD_SIZE / 2, cosine and sine], or NULL */
    int64_t rows, wave;
} Job;

INLINE int64_t tasks_per_head(const Job *job) {
    return job->step->first_tasks[job->wave + 1] - job->step->first_tasks[job->wave];
}

/* A wave's tasks are numbered for one KV head after another. */
INLINE const Task *task_of(const Job *job, int64_t number) {
    return job->step->tasks + job->step->first_tasks[job->wave] + number % tasks_per_head(job);
}

INLINE int kv_head_of(const Job *job, int64_t number) { return number / tasks_per_head(job); }

/* The numbers that a head has from its vector `v` on, as a constant if it has only whole ones. */
INLINE int64_t from_vector(int v) { return HEAD_SIZE % LANES ? HEAD_SIZE - v * LANES : LANES; }

INLINE floats head_vector(const float *head, int v) {
    return load(head + v * LANES, from_vector(v));
}

INLINE floats stored_vector(const Stored *head, int v) {
    return LOAD_STORED(head + v * LANES, from_vector(v));
}

INLINE Part *part_of(const Step *step, int64_t row, int64_t index, int head) {
    return step->parts + (row * (1 + step->wave_segments) + index) * HEADS + head;
}
