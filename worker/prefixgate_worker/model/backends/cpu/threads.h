/* What a kernel knows of the threads in threads.c. */

#include <stdint.h>

typedef void Work(const void *job, int64_t task);

typedef struct Threads {
    /* Does tasks 0 to count - 1, each once, and returns when all are done. A thread usually goes
     * on to the next number, so a task may fetch memory for that one. */
    void (*run)(struct Threads *threads, Work *work, const void *job, int64_t count);
} Threads;

/* Every kernel takes the same, so that calls can be recorded. */
typedef struct {
    const void *fixed; /* describes the operation */
    float *x, *out;
    const void *step; /* for attention, convolutions and scans */
    const float *rotations;
} Operands;

typedef void Kernel(Threads *threads, int64_t rows, const Operands *operands);
