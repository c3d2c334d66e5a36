/* One task of attention: the softmax of some queries over one segment.
 *
 * Lanes run over keys for the scores and over dimensions for the output, so one query fills them.
 */

#include <float.h>
#include <math.h>

#include "attention.h"

#define KEYS (WIDE * LANES)        /* taken at a time, so that their KV stays in the first cache */
#define SCORES (SEGMENT + STRANDS) /* in a row, which is padded to spread over the cache */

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
        IN_FOURS for (size_t d = 0; d < HEAD_SIZE; d++) {
            if (rows < TILE_ROWS) { /* Few queries wait for memory: it fetches their values. */
                const Stored *value = s->found[first + d * KEYS / HEAD_SIZE] + to_values;
                UNROLL for (int i = 0; i < KEYS * KV_BYTES; i += LINE)
                    __builtin_prefetch((const char *)(value + d * KEYS % HEAD_SIZE) + i, 0, 2);
            }
            ADD_PRODUCTS(sums, rows, vectors, q[r * HEAD_VECTORS * LANES + d],
                         s->keys[d][column + v]);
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
static void exponentiate(Scratch *s, int query, int start, int stop, float cap, Part *part) {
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
    IN_FOURS for (int64_t k = 0; k < stop - first; k++) {
        const Stored *value = s->found[first + k] + to_values;
        ADD_PRODUCTS(sums, rows, vectors, weights[r * SCORES + k],
                     rows == TILE_ROWS ? s->values[k][column + v]
                                       : stored_vector(value, column + v));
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

/* Whole tiles at the start of a prefill lie before `position`, and need not run. */
static int first_seeing(const Scratch *s, int count, int position) {
    int query = 0;
    while (query + TILE_ROWS < count && s->stops[query + TILE_ROWS - 1] <= position)
        query += TILE_ROWS;
    return query;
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
            store(s->q[i] + v * LANES, LANES, head_vector(x, v) * scale);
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
        exponentiate(s, i, start, padded, cap, parts[i]);
    }
    for (int first = start; first < stop; first += KEYS) {
        if (count >= TILE_ROWS) widen_values(s, s->found + first, to_values);
        FOR_TILES(weigh, s, count, first_seeing(s, count, first), first,
                  least(first + KEYS, stop), to_values)
    }
    for (int i = 0; i < count; i++)
        UNROLL for (int v = 0; v < HEAD_VECTORS; v++)
            store(parts[i]->out + v * LANES, from_vector(v), s->out[i][v]);
}
