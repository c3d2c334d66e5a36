/* One task of attention: the softmax of some queries over one segment.
 *
 * Lanes run over keys for the scores and over dimensions for the output, so one query fills them.
 */

#include <float.h>
#include <math.h>
#include <stdbool.h>

#include "attention.h"
#include "fetch.h"

#define SCORES (SEGMENT + STRANDS) /* in a row, which is padded to spread over the cache */
#define TURN 4                     /* dimensions or positions between two fetches */

/* What a thread holds during a task. Positions are counted from the segment's first. */
typedef struct {
    floats keys[HEAD_VECTORS * LANES][WIDE]; /* KEYS at a time, transposed and in float32 */
    floats scores[TASK_QUERIES][SCORES / LANES];
    float q[TASK_QUERIES][HEAD_VECTORS * LANES];
    int32_t starts[TASK_QUERIES], stops[TASK_QUERIES]; /* what each query sees */
    Part *parts[TASK_QUERIES];
    Reads reads;
} Scratch;

/* Fetches in one of a tile's `turns`. A whole tile has others beside it to share the fetching. A
 * smaller tile usually is alone, and fetches all `count` heads. */
INLINE void fetch_in_tile(Scratch *s, int rows, int count, int turns) {
    fetch(&s->reads, rows < TILE_ROWS ? parts_of(count, turns) : 1);
}

/* Meanwhile it fetches half as many keys or values. The scoring fetches the other half. */
static void transpose_keys(Scratch *s, Heads keys) {
    for (int column = 0; column < WIDE; column++, keys += LANES)
        for (int v = 0; v < HEAD_VECTORS; v++) {
            fetch(&s->reads, parts_of(KEYS / 2, WIDE * HEAD_VECTORS));
            floats x[LANES];
            UNROLL for (int k = 0; k < LANES; k++) x[k] = stored_vector(keys[k], v);
            transpose(x);
            UNROLL for (int d = 0; d < LANES; d++) s->keys[v * LANES + d][column] = x[d];
        }
}

/* Scores the transposed keys, which start at `first`, for `rows` queries from `query` on. */
INLINE void score(int rows, int vectors, Scratch *s, int query, int first) {
    for (int column = 0; column < WIDE; column += vectors) {
        const float *q = s->q[query];
        Tile sums = {0};
        for (size_t turn = 0; turn < HEAD_SIZE; turn += TURN) { /* A head is padded with zeros. */
            fetch_in_tile(s, rows, KEYS / 2, parts_of(HEAD_SIZE, TURN));
            UNROLL for (int d = 0; d < TURN; d++)
                ADD_PRODUCTS(sums, rows, vectors, q[r * HEAD_VECTORS * LANES + turn + d],
                             s->keys[turn + d][column + v]);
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

/* Caps a query's scores, masks those that it does not see, and returns the largest. */
static float find_peak(Scratch *s, int query, int start, int stop, float cap) {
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
    return largest(peaks);
}

/* Turns scores into weights, and returns their total. A masked one gets 0, and changes no sum. */
static float exponentiate(floats *scores, int start, int stop, float peak) {
    Strands totals = {0};
    for (floats *x = scores + start / LANES; x < scores + stop / LANES; x += WIDE) {
        floats weights[WIDE];
        UNROLL for (int v = 0; v < WIDE; v++) weights[v] = x[v] - peak;
        exp2_negatives(WIDE, weights);
        UNROLL for (int v = 0; v < WIDE; v++) totals[v % (STRANDS / LANES)] += x[v] = weights[v];
    }
    return join(totals);
}

/* Up to KEYS positions, whose values are weighed together. */
typedef struct {
    Heads values;
    int first, count;
    bool is_first; /* in the task, so that the parts hold nothing yet */
} Stretch;

INLINE void weigh_columns(int rows, int vectors, Scratch *s, int query, int column, Stretch at) {
    Part *const *parts = s->parts + query;
    Tile sums = {0};
    if (!at.is_first) {
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] = head_vector(parts[r]->out, column + v);
    }
    const float *weights = (const float *)s->scores[query] + at.first;
    for (int64_t turn = 0; turn < at.count; turn += TURN) { /* The padding weighs 0. */
        fetch_in_tile(s, rows, TURN, parts_of(HEAD_VECTORS, WIDE));
        UNROLL for (int k = 0; k < TURN; k++)
            ADD_PRODUCTS(sums, rows, vectors, weights[r * SCORES + turn + k],
                         stored_vector(at.values[turn + k], column + v));
    }
    UNROLL for (int r = 0; r < rows; r++) {
        float *out = parts[r]->out + column * LANES;
        UNROLL for (int v = 0; v < vectors; v++)
            store(out + v * LANES, from_vector(column + v), sums[r][v]);
    }
}

/* Adds a stretch's weighted values to the parts of `rows` queries from `query` on. */
INLINE void weigh(int rows, int vectors, Scratch *s, int query, Stretch at) {
    const int rest = HEAD_VECTORS % vectors;
    for (int column = 0; column < HEAD_VECTORS - rest; column += vectors)
        weigh_columns(rows, vectors, s, query, column, at);
    if (rest) weigh_columns(rows, rest, s, query, HEAD_VECTORS - rest, at);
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

/* Scales the task's queries, and notes what each sees and where its part goes. */
static void list_queries(Scratch *s, const Job *job, const Task *task, int kv_head, int start) {
    const Step *step = job->step;
    const int64_t segment = task->start / SEGMENT, base = segment * SEGMENT;
    const int64_t index = 1 + segment % step->wave_segments;
    const float scale = job->layer->scale * M_LOG2E; /* Scores are in base 2. */
    for (int i = 0; i < task->num_queries; i++) {
        const int64_t query = task->first_query + i, row = query / GROUP;
        const int head = kv_head * GROUP + query % GROUP;
        const float *x = job->qkv + (row * QKV_HEADS + head) * HEAD_SIZE;
        UNROLL for (int v = 0; v < HEAD_VECTORS; v++)
            store(s->q[i] + v * LANES, LANES, head_vector(x, v) * scale);
        s->starts[i] = most(step->starts[row] - base, start);
        s->stops[i] = least(step->positions[row] + 1, task->stop) - base;
        s->parts[i] = part_of(step, row, index, head);
    }
}

static void attend_segment(const void *argument, int64_t number) {
    static _Thread_local Scratch scratch;
    Scratch *s = &scratch;
    __asm__("" : "+r"(s)); /* Or the compiler asks the loader for the address again and again. */
    const Job *job = argument;
    const Task *task = task_of(job, number);
    const int64_t base = task->start / SEGMENT * SEGMENT;
    const int start = (task->start - base) / KEYS * KEYS, stop = task->stop - base;
    const int padded = parts_of(stop, KEYS) * KEYS, count = task->num_queries;
    const float cap = job->layer->softcap * M_LOG2E;
    list_reads(&s->reads, job, number, base + start, padded - start);
    list_queries(s, job, task, kv_head_of(job, number), start);

    for (int first = start; first < stop; first += KEYS) {
        transpose_keys(s, take(&s->reads, first - start));
        FOR_TILES(score, s, count, first_seeing(s, count, first), first)
    }
    float peaks[TASK_QUERIES]; /* All come first, so that no exponential waits for its own. */
    for (int i = 0; i < count; i++) peaks[i] = find_peak(s, i, start, padded, cap);
    for (int i = 0; i < count; i++) {
        s->parts[i]->peak = peaks[i];
        s->parts[i]->total = exponentiate(s->scores[i], start, padded, peaks[i]);
    }
    for (int first = start; first < stop; first += KEYS) {
        const Heads values = take(&s->reads, padded - start + first - start);
        const Stretch at = {values, first, least(stop - first, KEYS), first == start};
        FOR_TILES(weigh, s, count, first_seeing(s, count, first), at)
    }
}
