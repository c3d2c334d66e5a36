/* What a layer does around its attention. All arithmetic is float32. */

#include <math.h>
#include <stdbool.h>

#include "simd.h"

#define TILE_ROWS 6
#define WORDS (REGISTERS / 16)      /* vectors of weights that a panel has for each input */
#define PANEL (2 * WORDS * LANES)   /* outputs in a panel */
#define AHEAD 4096                  /* bytes of weights on their way from memory */
#define SERIAL_FLOATS 16384         /* Less than this is not worth a second thread. */

const int64_t lanes = LANES, panel_outputs = PANEL;

typedef struct {
    int64_t inputs, outputs;
    /* [panels, inputs, WORDS]. Each lane has two bfloat16 weights, of outputs LANES apart. */
    const words *weights;
    const float *bias; /* padded to whole panels, like the weights */
} Matrix;

typedef floats Tile[TILE_ROWS][2 * WORDS];

INLINE void multiply_tile(int rows, const Matrix *m, int64_t first, const float *x, Tile tile) {
    const int64_t inputs = m->inputs;
    const words *packed = m->weights + first / PANEL * inputs * WORDS;
    Tile sums;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * WORDS; v++)
            sums[r][v] = load(m->bias + first + v * LANES, LANES);

    for (int64_t i = 0; i < inputs; i++) {
        floats weights[2 * WORDS];
        UNROLL for (int w = 0; w < WORDS; w++, packed++) {
            __builtin_prefetch((const char *)packed + AHEAD);
            weights[2 * w] = (floats)(*packed << 16); /* bfloat16 is the top half of a float32. */
            weights[2 * w + 1] = (floats)(*packed & 0xffff0000);
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < 2 * WORDS; v++) sums[r][v] += x[r * inputs + i] * weights[v];
    }

    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < 2 * WORDS; v++) tile[r][v] = sums[r][v];
}

void multiply(int64_t threads, int64_t rows, const Matrix *m, const float *x, float *out,
              bool add) {
    /* Guided: long runs of weights first, and then a slowed thread leaves its tiles to others. */
#pragma omp parallel for collapse(2) schedule(guided) num_threads(threads)
    for (int64_t first = 0; first < m->outputs; first += PANEL)
        for (int64_t row = 0; row < rows; row += TILE_ROWS) {
            const float *from = x + row * m->inputs;
            Tile tile;
            switch (rows - row) { /* With `rows` a constant, the sums stay in registers. */
            case 1: multiply_tile(1, m, first, from, tile); break;
            case 2: multiply_tile(2, m, first, from, tile); break;
            case 3: multiply_tile(3, m, first, from, tile); break;
            case 4: multiply_tile(4, m, first, from, tile); break;
            case 5: multiply_tile(5, m, first, from, tile); break;
            default: multiply_tile(TILE_ROWS, m, first, from, tile);
            }
            int64_t width = m->outputs - first < PANEL ? m->outputs - first : PANEL;
            for (int64_t r = 0; r < TILE_ROWS && row + r < rows; r++)
                for (int64_t i = 0; i < width; i += LANES) {
                    float *to = out + (row + r) * m->outputs + first + i;
                    floats before = add ? load(to, width - i) : splat(0);
                    store(to, width - i, before + tile[r][i / LANES]);
                }
        }
}

void rms_norm(int64_t threads, int64_t rows, int64_t size, const float *x, const float *weight,
              float *restrict out, float eps) {
#pragma omp parallel for num_threads(threads) if (rows * size > SERIAL_FLOATS)
    for (int64_t row = 0; row < rows; row++) {
        const float *from = x + row * size;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = 0; i < size; i++) squares += from[i] * from[i];
        float scale = 1 / sqrtf(squares / size + eps);
        for (int64_t i = 0; i < size; i++) out[row * size + i] = from[i] * scale * weight[i];
    }
}

/* gate_up is [rows, 2, size]. */
void silu_gate(int64_t threads, int64_t rows, int64_t size, const float *gate_up, float *out) {
#pragma omp parallel for num_threads(threads) if (rows * size > SERIAL_FLOATS)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t i = 0; i < size; i += LANES) {
            const float *from = gate_up + 2 * row * size + i;
            floats gate = load(from, size - i), up = load(from + size, size - i);
            floats small = exp2_negative(larger(gate, -gate) * (float)-M_LOG2E);
            floats sigmoid = where(gate < 0, small, splat(1)) / (1 + small);
            store(out + row * size + i, size - i, gate * sigmoid * up);
        }
}
