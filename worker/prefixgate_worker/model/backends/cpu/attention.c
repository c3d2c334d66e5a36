/* Paged attention in float32. The compiler is given HEADS, KV_HEADS, HEAD_SIZE, KV_BYTES, SEGMENT
 * and TASK_QUERIES.
 *
 * A context is cut at the multiples of SEGMENT. Each query has a softmax of its own over each
 * segment, and those parts are folded in order. So a query's arithmetic is the same in a prefill
 * and in a decode, alone or beside others, and on whichever thread.
 *
 * Lanes run over keys for the scores and over dimensions for the output, so one query fills them.
 */

#include <float.h>
#include <math.h>

#include "simd.h"
#include "threads.h"

#define GROUP (HEADS / KV_HEADS)
#define QKV_HEADS (HEADS + 2 * KV_HEADS)
#define HEAD_VECTORS ((HEAD_SIZE + LANES - 1) / LANES)
#define KEYS (WIDE * LANES) /* taken at a time, so that their KV stays in the first cache */
#define SCORES (SEGMENT + STRANDS) /* in a row, which is padded to spread over the cache */
#define STORED_ROWS 8       /* in a task that stores KV */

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

/* What a thread holds during a task. Positions are counted from the segment's first. */
typedef struct {
    union { /* KEYS of either at a time, in float32 */
        floats keys[HEAD_VECTORS * LANES][WIDE];
        floats values[KEYS][HEAD_VECTORS];
    };
    floats out[TASK_QUERIES][HEAD_VECTORS];
    floats scores[TASK_QUERIES][SCORES / LANES];
    float q[TASK_QUERIES][HEAD_VECTORS * LANES];
    int32_t starts[TASK_QUERIES], stops[TASK_QUERIES]; /* what each query sees */
    const Stored *found[SEGMENT + 2 * KEYS];           /* each position's key */
} Scratch;

/* The numbers that a head has from its vector `v` on, as a constant if it has only whole ones. */
INLINE int64_t from_vector(int v) { return HEAD_SIZE % LANES ? HEAD_SIZE - v * LANES : LANES; }

INLINE floats stored_vector(const Stored *head, int v) {
    return LOAD_STORED(head + v * LANES, from_vector(v));
}

static void rotate(float *head, const float *turns) {
    const ints lane = lane_numbers();
    for (int v = 0; v < HEAD_VECTORS; v++) {
        floats x = load(head + v * LANES, from_vector(v)), swapped = shuffle(x, x, lane ^ 1);
        floats turn = load(turns + v * LANES, from_vector(v));
        floats cosine = shuffle(turn, turn, lane & ~1), sine = shuffle(turn, turn, lane | 1);
        floats crossed = where((lane & 1) == 0, -swapped, swapped) * sine;
        store(head + v * LANES, from_vector(v), fused(x, cosine, crossed));
    }
}

/* Rotates queries and keys in place, and copies keys and values to the KV memory. */
static void rotate_and_store(const void *argument, int64_t task) {
    const Job *job = argument;
    const Step *step = job->step;
    for (int64_t row = task * STORED_ROWS; row < least((task + 1) * STORED_ROWS, job->rows); row++) {
        float *heads = job->qkv + row * QKV_HEADS * HEAD_SIZE;
        for (int head = 0; job->rotations && head < HEADS + KV_HEADS; head++)
            rotate(heads + head * HEAD_SIZE, job->rotations + row * HEAD_SIZE);
        for (int plane = 0; plane < 2 * KV_HEADS; plane++) {
            const float *from = heads + (HEADS + plane) * HEAD_SIZE;
            Stored *to = job->layer->kv + (plane * step->num_slots + step->slots[row]) * HEAD_SIZE;
            for (int v = 0; v < HEAD_VECTORS; v++)
                STORE_STORED(to + v * LANES, from_vector(v), load(from + v * LANES, from_vector(v)));
        }
    }
}

/* Finds `count` keys from `position` on. Past the task's end they repeat its last one, because the
 * table may end there. */
static void locate(const Step *step, const Task *task, const Stored *keys, int64_t position,
                   int64_t count, const Stored **found) {
    const int64_t *block = step->blocks + task->table + position / step->block_size;
    const Stored **end = found + count, **last = found + least(count, task->stop - position);
    for (int64_t within = position % step->block_size; found < last; block++, within = 0) {
        const Stored *key = keys + (*block * step->block_size + within) * HEAD_SIZE;
        for (int64_t n = least(step->block_size - within, last - found); n--; key += HEAD_SIZE)
            *found++ = key;
    }
    for (; found < end; found++) *found = found[-1];
}

/* Transposes KEYS keys, and meanwhile fetches the next as many from memory. */
static void transpose_keys(Scratch *s, const Stored *const *found) {
    for (int k = 0; k < KEYS; k += 4) {
        const Stored *keys[] = {found[k], found[k + 1], found[k + 2], found[k + 3]};
        const char *coming = (const char *)found[KEYS + k];
        for (int v = 0; v < HEAD_VECTORS; v++) {
            UNROLL for (int i = 0; i < 4 * LANES * KV_BYTES; i += LINE, coming += LINE)
                __builtin_prefetch(coming, 0, 2);
            floats x[4];
            UNROLL for (int i = 0; i < 4; i++) x[i] = stored_vector(keys[i], v);
            transpose_fours(x);
            UNROLL for (int d = 0; d < LANES; d++)
                ((four_floats *)s->keys[v * LANES + d])[k / 4] = four_of(x[d % 4], d / 4);
        }
    }
}

/* Scores the transposed keys, which start at `first`, for `rows` queries from `query` on. */
INLINE void score(int rows, int vectors, Scratch *s, int query, int first, int64_t to_values) {
    for (int column = 0; column < WIDE; column += vectors) {
        const float *q = s->q[query];
        Tile sums = {0};
        for (size_t d = 0; d < HEAD_SIZE; d++) {
            if (rows <= 3) {
                const Stored *value = s->found[first + d * KEYS / HEAD_SIZE] + to_values;
                UNROLL for (int i = 0; i < KEYS * KV_BYTES; i += LINE)
                    __builtin_prefetch((const char *)(value + d * KEYS % HEAD_SIZE) + i, 0, 2);
            }
            ADD_PRODUCTS(sums, rows, vectors, q[r * HEAD_VECTORS * LANES + d], s->keys[d][column + v]);
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++)
                s->scores[query + r][first / LANES + column + v] = sums[r][v];
    }
}

/* cap * tanh(x / cap) */
INLINE floats soften(floats x, float cap) {
    floats small = exp2_negative(larger(x, -x) * (-2 * (float)M_LOG2E / cap));
    return where(x < 0, splat(-cap), splat(cap)) * (1 - small) / (1 + small);
}

/* Turns a query's scores into weights. What it does not see gets 0, which changes no sum. */
static void soften_scores(Scratch *s, int query, int start, int stop, float cap, Part *part) {
    floats *scores = s->scores[query];
    const int from = s->starts[query], to = s->stops[query];
    const int first = start / LANES, end = stop / LANES;
    for (int v = from / LANES; cap && v * LANES < to; v++) scores[v] = soften(scores[v], cap);
    for (int v = first; (from > start || to < stop) && v < end; v++) {
        ints positions = lane_numbers() + v * LANES;
        scores[v] = where((positions < from) | (positions >= to), splat(-INFINITY), scores[v]);
    }
    floats peaks = splat(-FLT_MAX);
    for (const floats *x = scores + first; x < scores + end; x += WIDE)
        peaks = larger(peaks, larger(larger(x[0], x[1]), larger(x[2], x[3])));
    const float peak = largest(peaks);
    Strands totals = {0};
    for (floats *x = scores + first; x < scores + end; x += WIDE) {
        floats weights[WIDE];
        UNROLL for (int v = 0; v < WIDE; v++) weights[v] = x[v] - peak;
        exp2_negatives(WIDE, weights);
        UNROLL for (int v = 0; v < WIDE; v++) totals[v % (STRANDS / LANES)] += x[v] = weights[v];
    }
    part->peak = peak, part->total = join(totals);
}

/* For whole tiles, which read each value many times. It fetches the next as many meanwhile. */
static void widen_values(Scratch *s, const Stored *const *found, int64_t to_values) {
    for (int k = 0; k < KEYS; k++) {
        UNROLL for (int i = 0; i < HEAD_SIZE * KV_BYTES; i += LINE)
            __builtin_prefetch((const char *)(found[KEYS + k] + to_values) + i, 0, 2);
        const Stored *value = found[k] + to_values;
        UNROLL for (int v = 0; v < HEAD_VECTORS; v++) s->values[k][v] = stored_vector(value, v);
    }
}

INLINE void weigh_columns(int rows, int vectors, Scratch *s, int query, int column, int first,
                          int stop, int64_t to_values) {
    Tile sums;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = s->out[query + r][column + v];
    const float *weights = (const float *)s->scores[query] + first;
    for (int64_t k = 0; k < stop - first; k++) {
        const Stored *value = s->found[first + k] + to_values;
        ADD_PRODUCTS(sums, rows, vectors, weights[r * SCORES + k],
                     rows == TILE_ROWS ? s->values[k][column + v] : stored_vector(value, column + v));
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) s->out[query + r][column + v] = sums[r][v];
}

/* Adds the weighted values of positions `first` to `stop`, for `rows` queries from `query` on. */
INLINE void weigh(int rows, int vectors, Scratch *s, int query, int first, int stop,
                  int64_t to_values) {
    const int rest = HEAD_VECTORS % vectors;
    for (int column = 0; column < HEAD_VECTORS - rest; column += vectors)
        weigh_columns(rows, vectors, s, query, column, first, stop, to_values);
    if (rest) weigh_columns(rows, rest, s, query, HEAD_VECTORS - rest, first, stop, to_values);
}

/* Runs a function on each tile of the queries that may see position `first` or a later one. With
 * constant sizes, its sums stay in registers. */
#define FOR_TILES(function, s, count, seeing, ...)                                           \
    for (int query = seeing, left; (left = count - query) > 0;) {                            \
        if (left >= TILE_ROWS)                                                               \
            function(TILE_ROWS, TILE_VECTORS, s, query, __VA_ARGS__), query += TILE_ROWS;    \
        else if (left >= 3) function(3, WIDE, s, query, __VA_ARGS__), query += 3;            \
        else if (left == 2) function(2, WIDE, s, query, __VA_ARGS__), query += 2;            \
        else function(1, WIDE, s, query, __VA_ARGS__), query += 1;                           \
    }

static int first_seeing(const Scratch *s, int count, int position) {
    int query = 0;
    while (query + TILE_ROWS < count && s->stops[query + TILE_ROWS - 1] <= position)
        query += TILE_ROWS;
    return query;
}

static Part *part_of(const Step *step, int64_t row, int64_t index, int head) {
    return step->parts + (row * (1 + step->wave_segments) + index) * HEADS + head;
}

static void attend_segment(const void *argument, int64_t number) {
    static _Thread_local Scratch scratch;
    Scratch *s = &scratch;
    __asm__("" : "+r"(s)); /* Or the compiler asks the loader for the address again and again. */
    const Job *job = argument;
    const Step *step = job->step;
    const int64_t *first_tasks = step->first_tasks + job->wave;
    const int64_t num_tasks = first_tasks[1] - first_tasks[0];
    const Task *task = step->tasks + first_tasks[0] + number % num_tasks;
    const int kv_head = number / num_tasks, count = task->num_queries;
    const int64_t segment = task->start / SEGMENT, base = segment * SEGMENT;
    const int64_t plane = step->num_slots * HEAD_SIZE, to_values = KV_HEADS * plane;
    const int start = (task->start - base) / KEYS * KEYS, stop = task->stop - base;
    const int padded = (stop + KEYS - 1) / KEYS * KEYS;
    /* Scores are in base 2. */
    const float scale = job->layer->scale * M_LOG2E, cap = job->layer->softcap * M_LOG2E;

    locate(step, task, job->layer->kv + kv_head * plane, base + start, padded + KEYS - start,
           s->found + start);
    for (int i = 0; i < count; i++) {
        const int64_t query = task->first_query + i, row = query / GROUP;
        const float *x = job->qkv + (row * QKV_HEADS + kv_head * GROUP + query % GROUP) * HEAD_SIZE;
        for (int v = 0; v < HEAD_VECTORS; v++) {
            store(s->q[i] + v * LANES, LANES, load(x + v * LANES, from_vector(v)) * scale);
            s->out[i][v] = splat(0);
        }
        s->starts[i] = most(step->starts[row] - base, start);
        s->stops[i] = least(step->positions[row] + 1 - base, stop);
    }

    for (int first = start; first < stop; first += KEYS) {
        transpose_keys(s, s->found + first);
        FOR_TILES(score, s, count, first_seeing(s, count, first), first, to_values)
    }
    Part *parts[TASK_QUERIES];
    for (int i = 0; i < count; i++) {
        const int64_t query = task->first_query + i, index = 1 + segment % step->wave_segments;
        parts[i] = part_of(step, query / GROUP, index, kv_head * GROUP + query % GROUP);
        soften_scores(s, i, start, padded, cap, parts[i]);
    }
    for (int first = start; first < stop; first += KEYS) {
        if (count >= TILE_ROWS) widen_values(s, s->found + first, to_values);
        FOR_TILES(weigh, s, count, first_seeing(s, count, first), first,
                  least(first + KEYS, stop), to_values)
    }
    for (int i = 0; i < count; i++) memcpy(parts[i]->out, s->out[i], sizeof parts[i]->out);
}

static void fold(Part *restrict sum, const Part *restrict part) {
    const float peak = part->peak > sum->peak ? part->peak : sum->peak;
    const floats fades = exp2_negative((floats){sum->peak, part->peak} - peak);
    sum->peak = peak, sum->total = sum->total * fades[0] + part->total * fades[1];
    for (int v = 0; v < HEAD_VECTORS; v++) {
        floats old = load(sum->out + v * LANES, from_vector(v)) * fades[0];
        floats new = load(part->out + v * LANES, from_vector(v));
        store(sum->out + v * LANES, from_vector(v), fused(new, splat(fades[1]), old));
    }
}

/* Folds a wave's parts of one row and KV head into those of the waves before. */
static void fold_wave(const void *argument, int64_t number) {
    const Job *job = argument;
    const Step *step = job->step;
    const int64_t row = number % job->rows, kv_head = number / job->rows;
    const int64_t base = job->wave * step->wave_segments;
    const int64_t first = most(step->starts[row] / SEGMENT - base, 0);
    const int64_t end = least(step->positions[row] / SEGMENT + 1 - base, step->wave_segments);
    const float *sinks = job->layer->sinks;
    for (int head = kv_head * GROUP; head < (kv_head + 1) * GROUP; head++) {
        Part *sum = part_of(step, row, 0, head);
        if (job->wave == 0) /* A sink is as a key with no value. */
            *sum = (Part){sinks ? sinks[head] * (float)M_LOG2E : -FLT_MAX, sinks ? 1 : 0, {0}};
        for (int64_t i = first; i < end; i++) fold(sum, part_of(step, row, 1 + i, head));
        float *out = job->out + (row * HEADS + head) * HEAD_SIZE;
        for (int v = 0; job->wave == step->num_waves - 1 && v < HEAD_VECTORS; v++)
            store(out + v * LANES, from_vector(v),
                  load(sum->out + v * LANES, from_vector(v)) / sum->total);
    }
}

void store_kv(Threads *threads, int64_t rows, const Operands *operands) {
    const Job job = {operands->step, operands->fixed, operands->x, NULL, operands->rotations, rows, 0};
    threads->run(threads, rotate_and_store, &job, (rows + STORED_ROWS - 1) / STORED_ROWS);
}

void attend(Threads *threads, int64_t rows, const Operands *operands) {
    store_kv(threads, rows, operands);
    Job job = {operands->step, operands->fixed, operands->x, operands->out, NULL, rows, 0};
    for (; job.wave < job.step->num_waves; job.wave++) {
        const int64_t *first_tasks = job.step->first_tasks + job.wave;
        threads->run(threads, attend_segment, &job, (first_tasks[1] - first_tasks[0]) * KV_HEADS);
        threads->run(threads, fold_wave, &job, rows * KV_HEADS);
    }
}
