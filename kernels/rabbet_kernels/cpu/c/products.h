/* What the kernels of c = a @ b share. */
#include "typed.h"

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

INLINE const Index *next_index(const Index *index) {
    return (const Index *)(index->axes + index->rank);
}

INLINE void batch_offsets(const Index *batch, i64 item, i64 offsets[3]) {
    for (int operand = A; operand <= C; operand++) list_offsets(batch, operand, item, 1, offsets + operand);
}

INLINE T add_lanes(Vector x) {
    typedef T Quad __attribute__((vector_size(16)));
    union { Vector whole; Quad quads[VECTOR_BYTES / 16]; } parts = {x};
    Quad quad = parts.quads[0];
    UNROLL for (int i = 1; i < VECTOR_BYTES / 16; i++) quad += parts.quads[i];
    T sum = 0;
    UNROLL for (int i = 0; i < 16 / sizeof(T); i++) sum += quad[i];
    return sum;
}

/* Peels one coordinate off a task's number. */
INLINE i64 take_block(Blocks blocks, i64 *task) {
    i64 block = *task % blocks.count;
    *task /= blocks.count;
    return block;
}
