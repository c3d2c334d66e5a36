/* Copies parts of a recurrent state from and to its pages in the KV memory. */

#include "simd.h"

#define ZEROS -1

/* These two are in state_plan.py. */
typedef struct {
    int64_t first_row, source, first_stop, end_stop;
} Chunk;

typedef struct {
    int64_t end_row, target;
} Stop;

typedef struct {
    float *planes; /* [num_planes, num_pages, piece_floats] */
    int64_t num_planes, num_pages, piece_floats, num_chunks;
    const Chunk *chunks;
    const Stop *stops;
    const int64_t *pages;
} Step;

typedef enum { READ, WRITE, FETCH } Move;

/* Moves `count` floats, from index `first` of the state whose table starts at `table`. */
INLINE void move(Move how, const Step *step, int64_t table, int64_t first, int64_t count,
                 float *own) {
    if (table == ZEROS) {
        if (how == READ) memset(own, 0, count * sizeof(float));
        return;
    }
    const int64_t size = step->piece_floats, piece = first / size;
    const int64_t *page = step->pages + table + piece / step->num_planes;
    for (int64_t done = 0, skipped = first % size, plane = piece % step->num_planes; done < count;
         skipped = 0) {
        float *held = step->planes + (plane * step->num_pages + *page) * size + skipped;
        const int64_t length = least(size - skipped, count - done);
        for (int64_t i = 0; i < length; i += how == FETCH ? LINE / sizeof(float) : LANES) {
            if (how == READ) store(own + done + i, length - i, load(held + i, length - i));
            if (how == WRITE) store(held + i, length - i, load(own + done + i, length - i));
            if (how == FETCH) __builtin_prefetch(held + i, 0, 2);
        }
        done += length;
        if (++plane == step->num_planes) plane = 0, page++;
    }
}

static void read_state(const Step *step, int64_t table, int64_t first, int64_t count, float *to) {
    move(READ, step, table, first, count, to);
}

static void write_state(const Step *step, int64_t table, int64_t first, int64_t count,
                        float *from) {
    move(WRITE, step, table, first, count, from);
}
