/* What the kernels of c = a @ b share. common/product.py describes such a product. */
#pragma once
#include "typed.h"

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

enum { A, B, C }; /* The operands. */

INLINE i64 stride_in(const ProductAxis *axis, int operand) {
    return operand == A ? axis->a_stride : operand == B ? axis->b_stride : axis->c_stride;
}

OUT_OF_LINE void list_offsets(const ProductIndex *index, int operand, i64 first, i64 count, i64 *offsets) {
    const ProductAxis *outer = ITEMS(index->axes), *inner = outer + index->axes.count - 1;
    for (i64 done = 0; done < count;) {
        i64 start = 0, rest = first + done;
        for (const ProductAxis *axis = inner; axis >= outer; rest /= axis->size, axis--)
            start += rest % axis->size * stride_in(axis, operand);
        i64 run = least(count - done, inner->size - (first + done) % inner->size);
        for (i64 i = 0, stride = stride_in(inner, operand); i < run; i++)
            offsets[done++] = start + i * stride;
    }
}

INLINE void batch_offsets(const ProductIndex *batch, i64 item, i64 offsets[3]) {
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
INLINE i64 take_piece(i64 pieces, i64 *task) {
    const i64 piece = *task % pieces;
    *task /= pieces;
    return piece;
}
