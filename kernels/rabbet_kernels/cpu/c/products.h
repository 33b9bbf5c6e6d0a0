/* What the kernels of c = a @ b share. */
#include "kernel.h"

#define LANES ((int)(VECTOR_BYTES / sizeof(T)))
typedef T Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));

enum { A, B, C };
typedef struct { i64 size, stride[3]; } Axis;
typedef struct { i64 rank, size; Axis axes[]; } Index;
typedef struct { i64 size, count; } Blocks;

OUT_OF_LINE void list_offsets(const Index *index, int operand, i64 first, i64 count, i64 *offsets) {
    const Axis *inner = index->axes + index->rank - 1;
    for (i64 done = 0; done < count;) {
        i64 start = 0, rest = first + done;
        for (const Axis *axis = inner; axis >= index->axes; rest /= axis->size, axis--)
            start += rest % axis->size * axis->stride[operand];
        i64 run = least(count - done, inner->size - (first + done) % inner->size);
        for (i64 i = 0, stride = inner->stride[operand]; i < run; i++)
            offsets[done++] = start + i * stride;
    }
}

/* Peels one coordinate off a task's number. */
INLINE i64 take_block(Blocks blocks, i64 *task) {
    i64 block = *task % blocks.count;
    *task /= blocks.count;
    return block;
}
