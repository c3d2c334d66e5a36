/* Convolutions and scans, as recurrent_layers.py defines them.
 *
 * A task takes some columns of one chunk through all its tokens in turn, with their state in the
 * first cache. Each column has a lane to itself, so no bit depends on the lanes or on the cuts.
 */

#include <math.h>

#include "states.h"
#include "threads.h"

#define CONV_COLUMNS 256 /* in a task */
#define USUAL_TAPS 4
#define SUMS 4           /* A sum over keys adds every 4th, since each has to wait for the last. */
#define PAIR 2           /* vectors of columns that go through the keys together */
#define ROWS_AHEAD 2     /* of the current one, that a task fetches */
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

/* Computes `width` channels of a row, from the input of each tap. */
INLINE void convolve_row(const Conv *conv, int64_t taps, int64_t first, int64_t width,
                         const float *const *inputs, float *out) {
    for (int64_t i = 0; i < width; i += LANES) {
        const int64_t count = width == CONV_COLUMNS ? LANES : width - i;
        floats sum = conv->bias ? load(conv->bias + first + i, count) : splat(0);
        _Pragma("GCC unroll 4") for (int64_t tap = 0; tap < taps; tap++)
            sum = fused(load(conv->weight + tap * conv->channels + first + i, count),
                        load(inputs[tap] + i, count), sum);
        store(out + i, count, conv->has_silu ? silu(sum) : sum);
    }
}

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
            if (row + ROWS_AHEAD < step->stops[stop].end_row)
                for (int64_t i = 0; i < width; i += LINE / sizeof(float)) {
                    __builtin_prefetch(INPUT(row + ROWS_AHEAD) + i);
                    __builtin_prefetch(out + ROWS_AHEAD * conv.channels + i, 1);
                }
            if (conv.taps == USUAL_TAPS && width == CONV_COLUMNS) /* with constant bounds */
                convolve_row(&conv, USUAL_TAPS, first, CONV_COLUMNS, inputs, out);
            else convolve_row(&conv, conv.taps, first, width, inputs, out);
        }
        for (int64_t i = 0; i < history; i++)
            write_state(step, step->stops[stop].target, own + i * conv.channels, width,
                        INPUT(row - history + i));
    }
}

void convolve(Threads *threads, int64_t rows, const Operands *operands) {
    (void)rows;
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

/* Some columns of one head's matrix, for one chunk. */
typedef struct {
    const Chunk *chunk;
    int64_t head, key_head, column, width, offset;
} Place;

/* A band is SUMS consecutive rows of a tile. */
typedef loose_floats Band[SUMS][TILE_COLUMNS / LANES];
#define BAND_FLOATS (SUMS * TILE_COLUMNS)

/* A task's memory. Each part has whole vectors of keys, with zeros after the last real one. */
typedef struct {
    Band **from, **to; /* the matrix before and after a row */
    Band **ahead;      /* the matrix of the next task, to be fetched; or NULL */
    Band *rates;
    float *q, *k, *changes, *decayed_k; /* [keys], for the current row */
} Scratch;

INLINE int64_t tiles_of(const Scan *scan) {
    return scan->heads * parts_of(scan->value_size, TILE_COLUMNS);
}

static Place place_of(const Scan *scan, const Step *step, int64_t task) {
    const int64_t tiles = parts_of(scan->value_size, TILE_COLUMNS);
    const int64_t head = task / tiles % scan->heads, column = task % tiles * TILE_COLUMNS;
    return (Place){step->chunks + task / tiles_of(scan),
                   head,
                   head / (scan->heads / scan->key_heads),
                   column,
                   least(TILE_COLUMNS, scan->value_size - column),
                   scan->offset + (head * scan->value_size + column) * scan->key_size};
}

/* Returns the change that a head's decay makes, for each of the next rows up to `end`. */
INLINE floats head_changes(const Scan *scan, Place place, int64_t row, int64_t end) {
    float logs[LANES] = {0};
    for (int64_t i = 0; i < least(LANES, end - row); i++)
        logs[i] = scan->log_decay.data[(row + i) * scan->log_decay.stride + place.head];
    return exp_minus_1(load(logs, LANES));
}

/* A task's part of each row is far from the last row's, which the processor does not foresee. */
INLINE void fetch_row(const Scan *scan, Place place, int64_t row, const float *out) {
    const int64_t first = place.head * scan->value_size + place.column;
    const int64_t first_key = place.key_head * scan->key_size, line = LINE / sizeof(float);
    for (int64_t i = 0; i < TILE_COLUMNS; i += line) {
        __builtin_prefetch(scan->v.data + row * scan->v.stride + first + i);
        __builtin_prefetch(out + row * scan->heads * scan->value_size + first + i, 1);
    }
    for (int64_t i = 0; i < scan->key_size; i += line) {
        __builtin_prefetch(scan->q.data + row * scan->q.stride + first_key + i);
        __builtin_prefetch(scan->k.data + row * scan->k.stride + first_key + i);
    }
}

/* Fills the scratch's parts for one row. `change` is the head's, if it has one decay. */
INLINE void prepare_row(Decay decay, const Scan *scan, Place place, int64_t row, Scratch own,
                        floats change) {
    const int64_t size = scan->key_size;
    const float *q = scan->q.data + row * scan->q.stride + place.key_head * size;
    const float *k = scan->k.data + row * scan->k.stride + place.key_head * size;
    const float *logs = scan->log_decay.data + row * scan->log_decay.stride;
    float q_scale = scan->scale, k_scale = 1;
    if (scan->normalizes) {
        q_scale /= sqrtf(sum_of_squares(q, size) + (float)scan->eps);
        k_scale /= sqrtf(sum_of_squares(k, size) + (float)scan->eps);
    }
    for (int64_t i = 0; i < size; i += LANES) {
        const floats keys = load(k + i, size - i) * k_scale;
        store(own.q + i, LANES, load(q + i, size - i) * q_scale);
        store(own.k + i, LANES, keys);
        if (decay == BY_KEY) {
            change = exp_minus_1(load(logs + place.head * size + i, size - i));
            store(own.changes + i, LANES, change);
        }
        if (scan->is_delta) store(own.decayed_k + i, LANES, fused(change, keys, keys));
    }
}

#define FOR_BAND UNROLL for (int s = 0; s < SUMS; s++)
#define FOR_PAIR UNROLL for (int v = 0; v < PAIR; v++)
#define TOTAL(sums, v) ((sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]))

/* Takes the tile's vectors `left` and `left + 1` through one row. */
INLINE void advance(Decay decay, const Scan *scan, Place place, int64_t row, int64_t left,
                    Scratch own, floats change, float *out) {
    const int64_t bands = parts_of(scan->key_size, SUMS);
    const int64_t first = place.head * scan->value_size + place.column + left * LANES;
    const float *given = scan->v.data + row * scan->v.stride + first;
    const float *betas = scan->beta.data + row * scan->beta.stride;
    floats values[PAIR], beta[PAIR], added[PAIR], sums[SUMS][PAIR] = {0};
    int64_t count[PAIR];
    FOR_PAIR {
        count[v] = most(place.width - (left + v) * LANES, 0);
        added[v] = values[v] = load(given + v * LANES, count[v]);
        beta[v] = decay == BY_RATES ? load(betas + first + v * LANES, count[v])
                                    : splat(betas[place.head]);
    }
    if (decay != BY_RATES && scan->is_delta) {
        floats known[SUMS][PAIR] = {0};
        for (int64_t band = 0; band < bands; band++) {
            Band *from = own.from[band];
            FOR_BAND FOR_PAIR known[s][v] =
                fused(splat(own.decayed_k[band * SUMS + s]), (*from)[s][left + v], known[s][v]);
        }
        FOR_PAIR added[v] -= TOTAL(known, v);
    }
    FOR_PAIR added[v] *= beta[v];
    for (int64_t band = 0; band < bands; band++) {
        Band *from = own.from[band], *to = own.to[band];
        if (own.ahead && left == 0)
            UNROLL for (size_t i = 0; i < sizeof(Band); i += LINE)
                __builtin_prefetch((const char *)own.ahead[band] + i, 0, 2);
        FOR_BAND {
            const floats q = splat(own.q[band * SUMS + s]), k = splat(own.k[band * SUMS + s]);
            if (decay == BY_KEY) change = splat(own.changes[band * SUMS + s]);
            FOR_PAIR {
                if (decay == BY_RATES) change = exp_minus_1(own.rates[band][s][left + v] * beta[v]);
                floats each = in_register((*from)[s][left + v]);
                (*to)[s][left + v] = each += fused(change, each, k * added[v]);
                sums[s][v] = fused(q, each, sums[s][v]);
            }
        }
    }
    FOR_PAIR {
        floats sum = TOTAL(sums, v);
        if (scan->skip) sum = fused(load(scan->skip + first + v * LANES, count[v]), values[v], sum);
        store(out + first + v * LANES, count[v], sum);
    }
}

/* A decode is bound by memory, so it works on the pages themselves if no band is cut in two. */
static int works_in_pages(const Scan *scan, const Step *step, Place place) {
    const Chunk *chunk = place.chunk;
    const int64_t rows = step->stops[chunk->end_stop - 1].end_row - chunk->first_row;
    return rows == 1 && chunk->source != ZEROS && place.width == TILE_COLUMNS &&
           scan->key_size % SUMS == 0 && place.offset % BAND_FLOATS == 0 &&
           step->piece_floats % BAND_FLOATS == 0;
}

static void find_bands(const Scan *scan, const Step *step, Place place, int64_t table,
                       Band **found) {
    Cursor at = cursor_at(step, table, place.offset);
    for (int64_t band = 0; band < scan->key_size / SUMS; band++)
        found[band] = (Band *)take(step, &at, BAND_FLOATS);
}

typedef enum { FROM_PAGES, TO_PAGES } Direction;

/* A head's last tile may have narrower rows in the state than in the scratch. */
static void copy_tile(Direction direction, const Scan *scan, const Step *step, Place place,
                      int64_t table, float *tile) {
    const int64_t parts = place.width == TILE_COLUMNS ? 1 : scan->key_size;
    const int64_t count = scan->key_size * place.width / parts;
    for (int64_t i = 0; i < parts; i++) {
        const int64_t first = place.offset + i * count;
        if (direction == FROM_PAGES) read_state(step, table, first, count, tile + i * TILE_COLUMNS);
        else write_state(step, table, first, count, tile + i * TILE_COLUMNS);
    }
}

static void copy_rates(const Scan *scan, Place place, float *tile) {
    const int64_t size = scan->value_size;
    const float *first = scan->rates + place.head * scan->key_size * size + place.column;
    for (int64_t i = 0; i < scan->key_size; i++)
        memcpy(tile + i * TILE_COLUMNS, first + i * size, place.width * sizeof(float));
}

INLINE void scan_tile(Decay decay, const Operands *operands, int64_t task) {
    const Scan scan = *(const Scan *)operands->fixed;
    const Step *step = operands->step;
    const Place place = place_of(&scan, step, task);
    const int64_t keys = parts_of(scan.key_size, STRANDS) * STRANDS, bands = keys / SUMS;
    ALIGNED Band matrix[bands], rates[decay == BY_RATES ? bands : 1];
    ALIGNED float q[keys], k[keys], changes[keys], decayed_k[keys];
    Band *from[bands], *to[bands], *ahead[bands];
    Scratch own = {from, to, NULL, rates, q, k, changes, decayed_k};
    if (decay == BY_RATES) copy_rates(&scan, place, memset(rates, 0, sizeof rates));

    const int is_in_pages = works_in_pages(&scan, step, place);
    if (is_in_pages) {
        find_bands(&scan, step, place, place.chunk->source, from);
        find_bands(&scan, step, place, step->stops[place.chunk->first_stop].target, to);
        const Place next = place_of(&scan, step, (task + 1) % (step->num_chunks * tiles_of(&scan)));
        if (works_in_pages(&scan, step, next))
            find_bands(&scan, step, next, next.chunk->source, own.ahead = ahead);
    } else {
        for (int64_t band = 0; band < bands; band++) from[band] = to[band] = matrix + band;
        if (place.width < TILE_COLUMNS || keys > scan.key_size) memset(matrix, 0, sizeof matrix);
        copy_tile(FROM_PAGES, &scan, step, place, place.chunk->source, (float *)matrix);
    }

    int64_t row = place.chunk->first_row;
    for (int64_t stop = place.chunk->first_stop; stop < place.chunk->end_stop; stop++) {
        const int64_t end = step->stops[stop].end_row;
        float by_row[LANES] = {0};
        for (int64_t lane = 0; row < end; row++, lane = (lane + 1) % LANES) {
            if (decay == BY_HEAD && lane == 0)
                store(by_row, LANES, head_changes(&scan, place, row, end));
            if (row + ROWS_AHEAD < end) fetch_row(&scan, place, row + ROWS_AHEAD, operands->out);
            const floats change = splat(by_row[lane]);
            prepare_row(decay, &scan, place, row, own, change);
            float *out = operands->out + row * scan.heads * scan.value_size;
            for (int64_t left = 0; left * LANES < place.width; left += PAIR)
                advance(decay, &scan, place, row, left, own, change, out);
        }
        if (!is_in_pages)
            copy_tile(TO_PAGES, &scan, step, place, step->stops[stop].target, (float *)matrix);
    }
}

static void scan_by_head(const void *job, int64_t task) { scan_tile(BY_HEAD, job, task); }

static void scan_by_key(const void *job, int64_t task) { scan_tile(BY_KEY, job, task); }

static void scan_by_rates(const void *job, int64_t task) { scan_tile(BY_RATES, job, task); }

void scan(Threads *threads, int64_t rows, const Operands *operands) {
    static Work *const works[] = {scan_by_head, scan_by_key, scan_by_rates};
    (void)rows;
    const Scan *scan = operands->fixed;
    const Step *step = operands->step;
    threads->run(threads, works[scan->decay], operands, step->num_chunks * tiles_of(scan));
}
