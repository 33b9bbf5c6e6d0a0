/* A product with only COLUMNS columns, such as the convolution that ends a decoder. They would
   leave most of a vector idle, so the vectors lie along the depth instead.

   The depth is some runs, each contiguous in a and at least a vector long. b is contiguous, as
   (batch, column, depth). */
#include "products.h"

#define ROWS (COLUMNS < 3 ? 4 : 2)
typedef int Mask __attribute__((vector_size(VECTOR_BYTES)));

typedef struct {
    i64 run;
    Blocks row_blocks;
    /* The Index of batch, of row and of the runs follow. */
} Layout;

INLINE Vector load(const T *from, Mask keep) { return (Vector)((Mask)*(const Vector *)from & keep); }

INLINE void add_products(Vector sums[ROWS][COLUMNS], const T **a, i64 k, const T *b, i64 depth, Mask keep) {
    UNROLL for (int i = 0; i < ROWS; i++)
        UNROLL for (int j = 0; j < COLUMNS; j++)
            sums[i][j] += load(a[i] + k, keep) * load(b + j * depth, keep);
}

KERNEL(few_columns) {
    const Layout *layout = (const Layout *)args;
    const Index *batch = (const Index *)(layout + 1), *row = next_index(batch), *runs = next_index(row);
    const i64 first = take_block(layout->row_blocks, &task) * layout->row_blocks.size;
    const i64 rows = least(layout->row_blocks.size, row->size - first);
    const i64 run = layout->run, depth = run * runs->size;
    i64 start[3], *a_rows = scratch, *c_rows = a_rows + rows, *a_runs = c_rows + rows;
    batch_offsets(batch, task, start);
    list_offsets(row, A, first, rows, a_rows);
    list_offsets(row, C, first, rows, c_rows);
    list_offsets(runs, A, 0, runs->size, a_runs);

    /* A run's last vector overlaps the one before it, and drops the lanes that they share. */
    Mask tail;
    for (int l = 0; l < VECTOR_BYTES / 4; l++) tail[l] = -(4 * l / sizeof(T) >= LANES - run % LANES);

    for (i64 r = 0; r < rows; r += ROWS) {
        Vector sums[ROWS][COLUMNS] = {0};
        const T *a[ROWS], *b = (const T *)operands[B] + start[B];
        UNROLL for (int i = 0; i < ROWS; i++)
            a[i] = (const T *)operands[A] + start[A] + a_rows[least(r + i, rows - 1)];
        for (i64 n = 0; n < runs->size; n++, b += run) {
            for (i64 k = 0; k + LANES <= run; k += LANES)
                add_products(sums, a, a_runs[n] + k, b + k, depth, ~(Mask){0});
            if (run % LANES) add_products(sums, a, a_runs[n] + run - LANES, b + run - LANES, depth, tail);
        }
        UNROLL for (int i = 0; i < ROWS; i++) {
            T *c = (T *)operands[C] + start[C] + c_rows[least(r + i, rows - 1)];
            UNROLL for (int j = 0; j < COLUMNS; j++) c[j] = add_lanes(sums[i][j]);
        }
    }
    return 0;
}
