/* The keys and values that a task of attention reads, and their fetching from memory.
 *
 * A processor has only so many lines on their way at once, and a burst of more stalls it. So the
 * loops that do a task's arithmetic each fetch a few of the keys or values that come later.
 */

#pragma once

#include "attention.h"

#define KEYS (WIDE * LANES) /* taken at a time, so that their KV stays in the first cache */

typedef const Stored *const *Heads; /* a key or a value for each of some positions */

typedef struct {
    /* The task's keys, its values, and the next task's first KEYS keys. The rest is room for
     * `fetch` to pass the end. */
    const Stored *heads[2 * SEGMENT + 3 * KEYS];
    Heads unfetched, end;
} Reads;

/* Finds `count` keys from `position` on. Past the task's end they repeat its last one, because the
 * table may end there. */
static void locate(const Job *job, int64_t number, int64_t position, int64_t count,
                   const Stored **found) {
    const Step *step = job->step;
    const Task *task = task_of(job, number);
    const Stored *keys = job->layer->kv + kv_head_of(job, number) * step->num_slots * HEAD_SIZE;
    const int64_t *block = step->blocks + task->table + position / step->block_size;
    const Stored **end = found + count, **last = found + least(count, task->stop - position);
    for (int64_t within = position % step->block_size; found < last; block++, within = 0) {
        const Stored *key = keys + (*block * step->block_size + within) * HEAD_SIZE;
        for (int64_t n = least(step->block_size - within, last - found); n--; key += HEAD_SIZE)
            *found++ = key;
    }
    for (; found < end; found++) *found = found[-1];
}

/* Lists a task's reads of `count` positions. The task before it has fetched the first KEYS. */
static void list_reads(Reads *reads, const Job *job, int64_t number, int64_t position, int count) {
    const int64_t to_values = KV_HEADS * job->step->num_slots * HEAD_SIZE;
    const int64_t next = (number + 1) % (tasks_per_head(job) * KV_HEADS);
    locate(job, number, position, count, reads->heads);
    for (int k = 0; k < count; k++) reads->heads[count + k] = reads->heads[k] + to_values;
    locate(job, next, task_of(job, next)->start, KEYS, reads->heads + 2 * count);
    reads->unfetched = reads->heads + KEYS, reads->end = reads->heads + 2 * count + KEYS;
}

/* Starts fetching `count` more heads, unless all are on their way. `count` is 2 * KEYS at most. */
INLINE void fetch(Reads *reads, int count) {
    const Heads next = reads->unfetched;
    if (next >= reads->end) return;
    UNROLL for (int n = 0; n < count; n++)
        UNROLL for (int i = 0; i < HEAD_SIZE * KV_BYTES; i += LINE)
            __builtin_prefetch((const char *)next[n] + i);
    reads->unfetched = next + count;
}

/* Returns KEYS heads from `index` on, and fetches those that the loops have not reached. */
INLINE Heads take(Reads *reads, int index) {
    while (reads->unfetched < reads->heads + index + KEYS) fetch(reads, 1);
    return reads->heads + index;
}
