/* A few rows times a large matrix, as in a decoder's step. The time goes into reading b, so these
   read it once, in the order in which it lies. A single row has its own copy of each loop, which
   the compiler can unroll. */
#include "products.h"

#define STREAMS 8 /* Rows or columns of b that are read side by side. */

typedef struct {
    i64 rows, columns, depth, a_row_stride, a_depth_stride, b_stride, c_row_stride, c_part_stride;
    Blocks parts, column_blocks;
    /* The Index of batch follows. */
} Layout;

typedef struct { const T *a, *b; T *c; i64 first, last, part; } Task;

INLINE Task find_task(const Layout *layout, char *const *operands, i64 task) {
    const i64 first = take_block(layout->column_blocks, &task) * layout->column_blocks.size;
    const i64 part = take_block(layout->parts, &task);
    i64 start[3];
    batch_offsets((const Index *)(layout + 1), task, start);
    return (Task){(const T *)operands[A] + start[A], (const T *)operands[B] + start[B],
                  (T *)operands[C] + start[C] + part * layout->c_part_stride, first,
                  least(layout->columns, first + layout->column_blocks.size), part};
}

INLINE void add_rows(const Layout *layout, Task t, i64 k, const int count, const i64 rows) {
    const i64 stride = layout->b_stride, c_stride = layout->c_row_stride;
    const T *b = t.b + k * stride;
    T a[MAX_ROWS][STREAMS];
    for (i64 i = 0; i < rows; i++)
        UNROLL for (int s = 0; s < count; s++)
            a[i][s] = t.a[i * layout->a_row_stride + (k + s) * layout->a_depth_stride];
    i64 j = t.first;
    for (; j + LANES <= t.last; j += LANES) {
        Vector read[STREAMS];
        UNROLL for (int s = 0; s < count; s++) {
            __builtin_prefetch(b + (s + STREAMS) * stride + j, 0, 2);
            read[s] = *(const Vector *)(b + s * stride + j);
        }
        for (i64 i = 0; i < rows; i++) {
            Vector *c = (Vector *)(t.c + i * c_stride + j), sum = *c;
            UNROLL for (int s = 0; s < count; s++) sum += a[i][s] * read[s];
            *c = sum;
        }
    }
    for (; j < t.last; j++)
        for (i64 i = 0; i < rows; i++)
            UNROLL for (int s = 0; s < count; s++) t.c[i * c_stride + j] += a[i][s] * b[s * stride + j];
}

/* For b with contiguous rows. */
KERNEL(sum_of_rows) {
    const Layout *layout = (const Layout *)args;
    const Task t = find_task(layout, operands, task);
    for (i64 i = 0; i < layout->rows; i++)
        __builtin_memset(t.c + i * layout->c_row_stride + t.first, 0, (t.last - t.first) * sizeof(T));
    i64 k = t.part * layout->parts.size;
    const i64 end = least(layout->depth, k + layout->parts.size);
    if (layout->rows == 1)
        for (; k + STREAMS <= end; k += STREAMS) add_rows(layout, t, k, STREAMS, 1);
    for (; k + STREAMS <= end; k += STREAMS) add_rows(layout, t, k, STREAMS, layout->rows);
    for (; k < end; k++) add_rows(layout, t, k, 1, layout->rows);
    return 0;
}

INLINE void dot_columns(const Layout *layout, Task t, i64 j, const int count, const i64 rows) {
    const i64 stride = layout->b_stride, first = t.part * layout->parts.size;
    const i64 depth = least(layout->parts.size, layout->depth - first);
    const T *b = t.b + j * stride + first;
    for (i64 i = 0; i < rows; i++) {
        const T *a = t.a + i * layout->a_row_stride + first;
        Vector sums[STREAMS] = {0};
        i64 k = 0;
        for (; k + LANES <= depth; k += LANES) {
            UNROLL for (i64 s = i; s < count; s += rows) /* The rows share out the next columns. */
                __builtin_prefetch(b + (s + STREAMS) * stride + k, 0, 2);
            UNROLL for (int s = 0; s < count; s++)
                sums[s] += *(const Vector *)(a + k) * *(const Vector *)(b + s * stride + k);
        }
        UNROLL for (int s = 0; s < count; s++) {
            T sum = add_lanes(sums[s]);
            for (i64 rest = k; rest < depth; rest++) sum += a[rest] * b[s * stride + rest];
            t.c[i * layout->c_row_stride + j + s] = sum;
        }
    }
}

/* For b with contiguous columns, and a with contiguous rows. */
KERNEL(dot_products) {
    const Layout *layout = (const Layout *)args;
    const Task t = find_task(layout, operands, task);
    i64 j = t.first;
    if (layout->rows == 1)
        for (; j + STREAMS <= t.last; j += STREAMS) dot_columns(layout, t, j, STREAMS, 1);
    for (; j + STREAMS <= t.last; j += STREAMS) dot_columns(layout, t, j, STREAMS, layout->rows);
    for (; j < t.last; j++) dot_columns(layout, t, j, 1, layout->rows);
    return 0;
}
