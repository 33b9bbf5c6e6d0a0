/* Finishes a product whose depth was split, by adding up its partial sums in order. */
#pragma once
#include "epilogue.h"
#include "products.h"

#define ROWS_ADDED_AT_ONCE 24

INLINE void add_vectors(const AddPartsArgs *args, T *to, const T *from, const int vectors, i64 tail) {
    Vector sums[4] = {0};
    for (i64 part = 0; part < args->parts; part++, from += args->row.size * args->columns)
        UNROLL for (int v = 0; v < vectors; v++) sums[v] += load_vector(from + v * LANES, tail);
    UNROLL for (int v = 0; v < vectors; v++) store_vector(to + v * LANES, tail, sums[v]);
}

KERNEL(add_parts, AddPartsArgs) {
    const i64 first_column = take_piece(args->column_blocks.pieces, &task) * args->column_blocks.size;
    const i64 columns = least(args->column_blocks.size, args->columns - first_column);
    const i64 end = least(args->row.size, (task + 1) * args->row_blocks.size);
    for (i64 top = task * args->row_blocks.size; top < end; top += ROWS_ADDED_AT_ONCE) {
        i64 rows = least(ROWS_ADDED_AT_ONCE, end - top), c_rows[ROWS_ADDED_AT_ONCE];
        list_offsets(&args->row, C, top, rows, c_rows);
        for (i64 i = 0; i < rows; i++) {
            const T *from = (const T *)operands[0] + (top + i) * args->columns + first_column;
            T *to = (T *)operands[1] + c_rows[i] + first_column;
            i64 j = 0;
            for (; j + 4 * LANES <= columns; j += 4 * LANES) add_vectors(args, to + j, from + j, 4, 0);
            for (; j < columns; j += LANES) add_vectors(args, to + j, from + j, 1, least(columns - j, LANES) % LANES);
        }
        run_epilogue(operands + 2, top, first_column, rows, columns);
    }
    return 0;
}
