/* Convolutions and scans, as recurrent_layers.py defines them.
 *
 * A task takes some columns of one chunk through all its tokens in turn, with their state in the
 * first cache. Each column has a lane to itself, so no bit depends on the lanes or on the cuts.
 */

#include <math.h>

#include "states.h"
#include "threads.h"

#define CONV_COLUMNS 512 /* in a task */
#define SUMS 4           /* A sum over keys adds every 4th, since each has to wait for the last. */
#define PAIR 2           /* vectors of columns that go through the keys together */
#define ALIGNED _Alignas(LINE)

typedef struct {
    const float *data;
    int64_t stride; /* between rows */
} Rows;

typedef struct {
    int64_t offset, channels, taps, dilation, has_silu;
    const float *weight, *bias;
    Rows x;
} Conv;

typedef enum { BY_HEAD, BY_KEY, BY_RATES } Decay;

typedef struct {
    int64_t offset, heads, key_heads, key_size, value_size, decay, is_delta, normalizes;
    const float *rates, *skip;
    double scale, eps;
    Rows q, k, v, log_decay, beta;
} Scan;

static void convolve_columns(const void *job, int64_t task) {
    const Operands *operands = job;
    const Conv conv = *(const Conv *)operands->fixed;
    const Step *step = operands->step;
    const int64_t parts = parts_of(conv.channels, CONV_COLUMNS);
    const Chunk *chunk = step->chunks + task / parts;
    const int64_t first = task % parts * CONV_COLUMNS;
    const int64_t width = least(CONV_COLUMNS, conv.channels - first);
    const int64_t history = (conv.taps - 1) * conv.dilation, own = conv.offset + first;
    ALIGNED float before[history + 1][CONV_COLUMNS];
    for (int64_t i = 0; i < history; i++)
        read_state(step, chunk->source, own + i * conv.channels, width, before[i]);
#define INPUT(row)                                                         \
    ((row) < chunk->first_row ? before[(row) - chunk->first_row + history] \
                              : conv.x.data + (row) * conv.x.stride + first)

    int64_t row = chunk->first_row;
    for (int64_t stop = chunk->first_stop; stop < chunk->end_stop; stop++) {
        for (; row < step->stops[stop].end_row; row++) {
            const float *inputs[conv.taps];
            for (int64_t tap = 0; tap < conv.taps; tap++)
                inputs[tap] = INPUT(row - history + tap * conv.dilation);
            float *out = operands->out + row * conv.channels + first;
            for (int64_t i = 0; i < width; i += LANES) {
                floats sum = conv.bias ? load(conv.bias + first + i, width - i) : splat(0);
                for (int64_t tap = 0; tap < conv.taps; tap++)
                    sum = fused(load(conv.weight + tap * conv.channels + first + i, width - i),
                                load(inputs[tap] + i, width - i), sum);
                store(out + i, width - i, conv.has_silu ? silu(sum) : sum);
            }
        }
        for (int64_t i = 0; i < history; i++)
            write_state(step, step->stops[stop].target, own + i * conv.channels, width,
                        (float *)INPUT(row - history + i));
    }
}

void convolve(Threads *threads, int64_t rows, const Operands *operands) {
    const int64_t parts = parts_of(((const Conv *)operands->fixed)->channels, CONV_COLUMNS);
    const Step *step = operands->step;
    threads->run(threads, convolve_columns, operands, step->num_chunks * parts);
}

/* e^x - 1, with all its digits near 0. There, the error of e^x would build up over the tokens. */
INLINE floats exp_minus_1(floats x) {
    static const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2};
    const float rounder = 0x1.8p23f + 127; /* It leaves the exponent's bits at the low end. */
    x = -larger(splat(-88), -larger(splat(-32), x)); /* In this order, it keeps a NaN. */
    const floats rounded = x * (float)M_LOG2E + rounder, twos = rounded - rounder;
    const floats rest = fused(twos, splat(2.12194440e-4f), fused(twos, splat(-0.693359375f), x));
    floats sum = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 5; i++) sum = fused(sum, rest, splat(terms[i]));
    const floats power = (floats)((words)rounded << 23);
    return fused(fused(sum, rest * rest, rest), power, power - 1);
}

INLINE float inverse_length(const float *x, int64_t size, float eps) {
    return 1 / sqrtf(sum_of_squares(x, size) + eps);
}

/* Some columns of one head's matrix, for one chunk. */
typedef struct {
    const Chunk *chunk;
    int64_t head, column, width, offset;
} Place;

/* A task's memory. Each part has whole vectors of keys, with zeros after the last real one. */
typedef struct {
    loose_floats *matrix, *rates;       /* [keys, TILE_COLUMNS / LANES] */
    float *q, *k, *changes, *decayed_k; /* [keys], for the current row */
} Scratch;

INLINE Place place_of(const Scan *scan, const Step *step, int64_t task) {
    const int64_t tiles = parts_of(scan->value_size, TILE_COLUMNS);
    const int64_t head = task / tiles % scan->heads, column = task % tiles * TILE_COLUMNS;
    return (Place){step->chunks + task / tiles / scan->heads, head, column,
                   least(TILE_COLUMNS, scan->value_size - column),
                   scan->offset + (head * scan->value_size + column) * scan->key_size};
}

/* Fills the scratch's parts for one row. Returns the change that the head's decay makes. */
INLINE floats prepare_row(Decay decay, const Scan *scan, int64_t head, int64_t row, Scratch own) {
    const int64_t size = scan->key_size, first = head / (scan->heads / scan->key_heads) * size;
    const float *q = scan->q.data + row * scan->q.stride + first;
    const float *k = scan->k.data + row * scan->k.stride + first;
    const float *logs = scan->log_decay.data + row * scan->log_decay.stride;
    float q_scale = scan->scale, k_scale = 1;
    if (scan->normalizes)
        q_scale *= inverse_length(q, size, scan->eps), k_scale = inverse_length(k, size, scan->eps);
    floats change = decay == BY_HEAD ? exp_minus_1(splat(logs[head])) : splat(0);
    for (int64_t i = 0; i < size; i += LANES) {
        const floats keys = load(k + i, size - i) * k_scale;
        store(own.q + i, LANES, load(q + i, size - i) * q_scale);
        store(own.k + i, LANES, keys);
        if (decay == BY_KEY) {
            change = exp_minus_1(load(logs + head * size + i, size - i));
            store(own.changes + i, LANES, change);
        }
        if (scan->is_delta) store(own.decayed_k + i, LANES, fused(change, keys, keys));
    }
    return change;
}

#define FOR_KEYS(size)                                \
    for (int64_t base = 0; base < size; base += SUMS) \
        UNROLL for (int s = 0; s < SUMS; s++)
#define FOR_PAIR UNROLL for (int v = 0; v < PAIR; v++)
#define AT(key, v) ((key) * (TILE_COLUMNS / LANES) + column / LANES + (v))
#define TOTAL(sums, v) ((sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]))

/* Takes a pair of vectors of the tile's columns through one row. */
INLINE void advance(Decay decay, const Scan *scan, Place place, int64_t row, int64_t column,
                    Scratch own, floats change, float *out) {
    const int64_t size = scan->key_size;
    const int64_t first = place.head * scan->value_size + place.column + column;
    const float *given = scan->v.data + row * scan->v.stride + first;
    const float *betas = scan->beta.data + row * scan->beta.stride;
    floats values[PAIR], beta[PAIR], added[PAIR], sums[SUMS][PAIR] = {0};
    int64_t count[PAIR];
    FOR_PAIR {
        count[v] = most(place.width - column - v * LANES, 0);
        added[v] = values[v] = load(given + v * LANES, count[v]);
        beta[v] = decay == BY_RATES ? load(betas + first + v * LANES, count[v])
                                    : splat(betas[place.head]);
    }
    if (decay != BY_RATES && scan->is_delta) {
        floats known[SUMS][PAIR] = {0};
        FOR_KEYS(size) FOR_PAIR known[s][v] =
            fused(splat(own.decayed_k[base + s]), own.matrix[AT(base + s, v)], known[s][v]);
        FOR_PAIR added[v] -= TOTAL(known, v);
    }
    FOR_PAIR added[v] *= beta[v];
    FOR_KEYS(size) {
        const floats q = splat(own.q[base + s]), k = splat(own.k[base + s]);
        if (decay == BY_KEY) change = splat(own.changes[base + s]);
        FOR_PAIR {
            if (decay == BY_RATES) change = exp_minus_1(own.rates[AT(base + s, v)] * beta[v]);
            floats each = own.matrix[AT(base + s, v)];
            own.matrix[AT(base + s, v)] = each += fused(change, each, k * added[v]);
            sums[s][v] = fused(q, each, sums[s][v]);
        }
    }
    FOR_PAIR {
        floats sum = TOTAL(sums, v);
        if (scan->skip) sum = fused(load(scan->skip + first + v * LANES, count[v]), values[v], sum);
        store(out + first + v * LANES, count[v], sum);
    }
}

/* Copies the task's tile, whose rows are narrower in the state if it is a head's last. */
INLINE void copy_tile(Move how, const Scan *scan, const Step *step, Place place, int64_t table,
                      float *tile) {
    const int64_t rows = place.width == TILE_COLUMNS ? 1 : scan->key_size;
    const int64_t count = scan->key_size * place.width / rows;
    for (int64_t i = 0; i < rows; i++)
        (how == READ ? read_state : write_state)(step, table, place.offset + i * count, count,
                                                 tile + i * TILE_COLUMNS);
}

INLINE void scan_tile(Decay decay, const Operands *operands, int64_t task) {
    const Scan scan = *(const Scan *)operands->fixed;
    const Step *step = operands->step;
    const Place place = place_of(&scan, step, task);
    const int64_t keys = parts_of(scan.key_size, STRANDS) * STRANDS;
    ALIGNED float matrix[keys][TILE_COLUMNS], rates[decay == BY_RATES ? keys : 1][TILE_COLUMNS];
    ALIGNED float q[keys], k[keys], changes[keys], decayed_k[keys];
    const Scratch own = {(loose_floats *)matrix, (loose_floats *)rates, q, k, changes, decayed_k};
    if (place.width < TILE_COLUMNS || keys > scan.key_size) memset(matrix, 0, sizeof matrix);
    if (decay == BY_RATES) {
        const float *of_head = scan.rates + place.head * scan.key_size * scan.value_size;
        memset(rates, 0, sizeof rates);
        for (int64_t i = 0; i < scan.key_size; i++)
            memcpy(rates[i], of_head + i * scan.value_size + place.column,
                   place.width * sizeof(float));
    }
    copy_tile(READ, &scan, step, place, place.chunk->source, *matrix);

    int64_t row = place.chunk->first_row;
    for (int64_t stop = place.chunk->first_stop; stop < place.chunk->end_stop; stop++) {
        for (; row < step->stops[stop].end_row; row++) {
            const floats change = prepare_row(decay, &scan, place.head, row, own);
            float *out = operands->out + row * scan.heads * scan.value_size;
            for (int64_t column = 0; column < place.width; column += PAIR * LANES)
                advance(decay, &scan, place, row, column, own, change, out);
        }
        copy_tile(WRITE, &scan, step, place, step->stops[stop].target, *matrix);
    }
}

static void scan_by_head(const void *job, int64_t task) { scan_tile(BY_HEAD, job, task); }

static void scan_by_key(const void *job, int64_t task) { scan_tile(BY_KEY, job, task); }

static void scan_by_rates(const void *job, int64_t task) { scan_tile(BY_RATES, job, task); }

void scan(Threads *threads, int64_t rows, const Operands *operands) {
    static Work *const works[] = {scan_by_head, scan_by_key, scan_by_rates};
    const Scan *scan = operands->fixed;
    const int64_t tiles = scan->heads * parts_of(scan->value_size, TILE_COLUMNS);
    const Step *step = operands->step;
    threads->run(threads, works[scan->decay], operands, step->num_chunks * tiles);
}
