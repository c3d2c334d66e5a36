/* Finds parts of a recurrent state in its pages of the KV memory, and copies them. */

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

/* A place in a state. A piece is the part of one page that lies in one plane. */
typedef struct {
    const int64_t *page;
    int64_t plane, within;
} Cursor;

/* Returns the place of float `index`, in the state whose table starts at `table`. */
INLINE Cursor cursor_at(const Step *step, int64_t table, int64_t index) {
    const int64_t piece = index / step->piece_floats;
    return (Cursor){step->pages + table + piece / step->num_planes, piece % step->num_planes,
                    index % step->piece_floats};
}

/* Returns the address of the next `count` floats, which must lie in one piece, and passes them. */
INLINE float *take(const Step *step, Cursor *at, int64_t count) {
    const int64_t piece = at->plane * step->num_pages + *at->page;
    float *found = step->planes + piece * step->piece_floats + at->within;
    if ((at->within += count) == step->piece_floats) {
        at->within = 0;
        if (++at->plane == step->num_planes) at->plane = 0, at->page++;
    }
    return found;
}

static void read_state(const Step *step, int64_t table, int64_t first, int64_t count, float *to) {
    if (table == ZEROS) {
        memset(to, 0, count * sizeof(float));
        return;
    }
    Cursor at = cursor_at(step, table, first);
    for (int64_t length; count; count -= length, to += length) {
        length = least(step->piece_floats - at.within, count);
        memcpy(to, take(step, &at, length), length * sizeof(float));
    }
}

static void write_state(const Step *step, int64_t table, int64_t first, int64_t count,
                        const float *from) {
    Cursor at = cursor_at(step, table, first);
    for (int64_t length; count; count -= length, from += length) {
        length = least(step->piece_floats - at.within, count);
        memcpy(take(step, &at, length), from, length * sizeof(float));
    }
}
