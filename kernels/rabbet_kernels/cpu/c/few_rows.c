/* A few rows times a large matrix, as in a decoder's step. The time goes into reading b, so these
   read it once, in the order in which it lies. A single row has its own copy of each loop, which
   the compiler can unroll. */
#include "epilogue.h"
#include "products.h"

typedef struct { const T *a, *b; T *c; i64 first, last, part; } FewRowsTask;

INLINE FewRowsTask few_rows_task(const FewRowsArgs *args, char *const *operands, i64 task) {
    const i64 first = take_piece(args->column_blocks.pieces, &task) * args->column_blocks.size;
    const i64 part = take_piece(args->parts.pieces, &task);
    i64 start[3];
    batch_offsets(&args->batch, task, start);
    return (FewRowsTask){(const T *)operands[A] + start[A], (const T *)operands[B] + start[B],
                         (T *)operands[C] + start[C] + part * args->c_part_stride, first,
                         least(args->columns, first + args->column_blocks.size), part};
}

INLINE void finish_few_rows(const FewRowsArgs *args, char *const *operands, FewRowsTask t) {
    run_epilogue(operands + 3, (t.c - (T *)operands[C]) / args->columns, t.first, args->rows, t.last - t.first);
}

INLINE void add_rows_of_b(const FewRowsArgs *args, FewRowsTask t, i64 k, const int count, const i64 rows) {
    const i64 stride = args->b_stride, c_stride = args->c_row_stride;
    const T *b = t.b + k * stride;
    T a[MAX_SUMMED_ROWS][STREAMS];
    for (i64 i = 0; i < rows; i++)
        UNROLL for (int s = 0; s < count; s++)
            a[i][s] = t.a[i * args->a_row_stride + (k + s) * args->a_depth_stride];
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
KERNEL(sum_of_rows, FewRowsArgs) {
    const FewRowsTask t = few_rows_task(args, operands, task);
    for (i64 i = 0; i < args->rows; i++)
        __builtin_memset(t.c + i * args->c_row_stride + t.first, 0, (t.last - t.first) * sizeof(T));
    i64 k = t.part * args->parts.size;
    const i64 end = least(args->depth, k + args->parts.size);
    if (args->rows == 1)
        for (; k + STREAMS <= end; k += STREAMS) add_rows_of_b(args, t, k, STREAMS, 1);
    for (; k + STREAMS <= end; k += STREAMS) add_rows_of_b(args, t, k, STREAMS, args->rows);
    for (; k < end; k++) add_rows_of_b(args, t, k, 1, args->rows);
    finish_few_rows(args, operands, t);
    return 0;
}

INLINE void dot_columns(const FewRowsArgs *args, FewRowsTask t, i64 j, const int count, const i64 rows) {
    const i64 stride = args->b_stride, first = t.part * args->parts.size;
    const i64 depth = least(args->parts.size, args->depth - first);
    const T *b = t.b + j * stride + first;
    for (i64 i = 0; i < rows; i++) {
        const T *a = t.a + i * args->a_row_stride + first;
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
            t.c[i * args->c_row_stride + j + s] = sum;
        }
    }
}

/* For b with contiguous columns, and a with contiguous rows. */
KERNEL(dot_products, FewRowsArgs) {
    const FewRowsTask t = few_rows_task(args, operands, task);
    i64 j = t.first;
    if (args->rows == 1)
        for (; j + STREAMS <= t.last; j += STREAMS) dot_columns(args, t, j, STREAMS, 1);
    for (; j + STREAMS <= t.last; j += STREAMS) dot_columns(args, t, j, STREAMS, args->rows);
    for (; j < t.last; j++) dot_columns(args, t, j, 1, args->rows);
    finish_few_rows(args, operands, t);
    return 0;
}
