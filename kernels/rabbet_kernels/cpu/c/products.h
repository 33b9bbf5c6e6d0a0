/* What the kernels of c = a @ b share. common/product.py describes such a product. */
#pragma once
#include "typed.h"

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

enum { A, B, C }; /* The operands. */

INLINE i64 stride_in(const ProductAxis *axis, int operand) {
    return operand == A ? axis->a_stride : operand == B ? axis->b_stride : axis->c_stride;
}

#define LONG_LANES (VECTOR_BYTES / 8)
typedef i64 Longs __attribute__((vector_size(VECTOR_BYTES), aligned(8)));

/* to[i] = first + i * stride */
INLINE void count_up(i64 *to, i64 count, i64 first, i64 stride) {
    Longs steps;
    UNROLL for (int l = 0; l < LONG_LANES; l++) steps[l] = l * stride;
    for (; count >= LONG_LANES; count -= LONG_LANES, to += LONG_LANES, first += LONG_LANES * stride) *(Longs *)to = steps + first;
    for (; count > 0; count--, first += stride) *to++ = first;
}

OUT_OF_LINE void list_offsets(const ProductIndex *index, int operand, i64 first, i64 count, i64 *offsets) {
    const ProductAxis *axes = ITEMS(index->axes);
    const i64 last = index->axes.count - 1, size = axes[last].size, stride = stride_in(axes + last, operand);
    i64 at[last + 1], start = 0;
    for (i64 i = last; i >= 0; first /= axes[i--].size) {
        at[i] = first % axes[i].size;
        if (i < last) start += at[i] * stride_in(axes + i, operand);
    }
    for (i64 from = at[last]; count > 0; count -= size - from, offsets += size - from, from = 0) {
        count_up(offsets, least(size - from, count), start + from * stride, stride);
        for (i64 i = last - 1; i >= 0; at[i--] = 0) {
            start += stride_in(axes + i, operand);
            if (++at[i] < axes[i].size) break;
            start -= axes[i].size * stride_in(axes + i, operand);
        }
    }
}

/* A launch's operands start with all the pieces of a. From the last on, they are as for a whole a. */
INLINE char *const *skip_pieces(const ProductIndex *index, char *const *operands) {
    return index->pieces.count ? operands + index->pieces.count - 1 : operands;
}

/* `start` is the offset of the piece's own first window. */
INLINE void list_rectangle(Rectangle r, i64 start, i64 first, i64 count, i64 *offsets) {
    const i64 image = first / r.image_pixels;
    start += image * r.image_stride;
    for (i64 corner = image * r.image_pixels + r.first - first; corner < count; corner += r.image_pixels, start += r.image_stride)
        for (i64 y = corner < 0 ? -corner / r.line_pixels : 0, at; y < r.lines && (at = corner + y * r.line_pixels) < count; y++) {
            const i64 from = greatest(at, 0), length = least(at + r.length, count) - from;
            count_up(offsets + from, length, start + y * r.line_stride + (from - at) * r.pixel_stride, r.pixel_stride);
        }
}

/* As `list_offsets`, from the operand A, whose elements have that size. */
OUT_OF_LINE void list_offsets_of_a(const ProductIndex *index, char *const *operands, i64 size, i64 first, i64 count, i64 *offsets) {
    const i64 pieces = index->pieces.count;
    if (!pieces) list_offsets(index, A, first, count, offsets);
    for (i64 i = 0; i < pieces; i++) {
        const i64 distance = (__INTPTR_TYPE__)operands[A + i + 1 - pieces] - (__INTPTR_TYPE__)operands[A];
        list_rectangle(ITEMS(index->pieces)[i], distance / size, first, count, offsets);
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
