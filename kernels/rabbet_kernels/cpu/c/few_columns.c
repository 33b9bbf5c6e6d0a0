/* A product with up to MAX_FEW_COLUMNS columns, such as the convolution that ends a decoder. They
   would leave most of a vector idle, so the vectors lie along the depth instead.

   The depth is some runs, each contiguous in a and at least a vector long. b is contiguous, as
   (batch, column, depth). */
#include "products.h"

typedef int LaneMask __attribute__((vector_size(VECTOR_BYTES)));
typedef Vector DotSums[ROWS_AT_ONCE][MAX_FEW_COLUMNS];
typedef struct { const T *a, *b; T *c; const i64 *a_rows, *c_rows, *a_runs; i64 rows; } FewColumnsTask;

INLINE Vector load_masked(const T *from, LaneMask keep) { return (Vector)((LaneMask)*(const Vector *)from & keep); }

INLINE void add_dots(DotSums sums, const int rows, const int columns, const T **a, i64 k, const T *b,
                     i64 depth, LaneMask keep) {
    Vector weights[MAX_FEW_COLUMNS];
    UNROLL for (int j = 0; j < columns; j++) weights[j] = in_register(load_masked(b + j * depth, keep));
    UNROLL for (int i = 0; i < rows; i++) {
        const Vector inputs = in_register(load_masked(a[i] + k, keep));
        UNROLL for (int j = 0; j < columns; j++) sums[i][j] += inputs * weights[j];
    }
}

INLINE void dot_rows(const FewColumnsArgs *args, FewColumnsTask t, LaneMask tail, const int columns) {
    const int rows = columns < 3 ? ROWS_AT_ONCE : ROWS_AT_ONCE / 2;
    const i64 run = args->run, runs = args->runs.size, depth = run * runs;
    for (i64 r = 0; r < t.rows; r += rows) {
        DotSums sums;
        const T *a[ROWS_AT_ONCE], *b = t.b;
        UNROLL for (int i = 0; i < rows; i++) {
            a[i] = t.a + t.a_rows[least(r + i, t.rows - 1)];
            UNROLL for (int j = 0; j < columns; j++) sums[i][j] = (Vector){0};
        }
        for (i64 n = 0; n < runs; n++, b += run) {
            for (i64 k = 0; k + LANES <= run; k += LANES)
                add_dots(sums, rows, columns, a, t.a_runs[n] + k, b + k, depth, ~(LaneMask){0});
            if (run % LANES) add_dots(sums, rows, columns, a, t.a_runs[n] + run - LANES, b + run - LANES, depth, tail);
        }
        UNROLL for (int i = 0; i < rows; i++) {
            T *c = t.c + t.c_rows[least(r + i, t.rows - 1)];
            UNROLL for (int j = 0; j < columns; j++) c[j] = add_lanes(sums[i][j]);
        }
    }
}

KERNEL(few_columns, FewColumnsArgs) {
    operands = skip_pieces(&args->row, operands);
    const i64 first = take_piece(args->row_blocks.pieces, &task) * args->row_blocks.size;
    const i64 rows = least(args->row_blocks.size, args->row.size - first);
    i64 start[3], *a_rows = scratch, *c_rows = a_rows + rows, *a_runs = c_rows + rows;
    batch_offsets(&args->batch, task, start);
    list_offsets_of_a(&args->row, operands, sizeof(T), first, rows, a_rows);
    list_offsets(&args->row, C, first, rows, c_rows);
    list_offsets(&args->runs, A, 0, args->runs.size, a_runs);
    const FewColumnsTask t = {(const T *)operands[A] + start[A], (const T *)operands[B] + start[B],
                              (T *)operands[C] + start[C], a_rows, c_rows, a_runs, rows};

    /* A run's last vector overlaps the one before it, and drops the lanes that they share. */
    LaneMask tail;
    for (int l = 0; l < VECTOR_BYTES / 4; l++) tail[l] = -(4 * l / sizeof(T) >= LANES - args->run % LANES);

    _Static_assert(MAX_FEW_COLUMNS == 4, "each number of columns has its own copy of the loop");
    switch (args->columns) {
    case 1: dot_rows(args, t, tail, 1); break;
    case 2: dot_rows(args, t, tail, 2); break;
    case 3: dot_rows(args, t, tail, 3); break;
    default: dot_rows(args, t, tail, 4);
    }
    return 0;
}
