/* Copying a block of b into the panels that the microkernel reads. */
#pragma once
#include "microkernel.h"
#include "squares.h"

/* The vectors in a panel that has `columns` columns left to cover. */
INLINE int panel_vectors(i64 columns) { return (columns + LANES - 1) / LANES; }

/* How many of the offsets count up one by one from the first. */
INLINE i64 run_length(const i64 *offsets, i64 count) {
    i64 length = 1;
    while (length < count && offsets[length] == offsets[0] + length) length++;
    return length;
}

OUT_OF_LINE void pack_strided_panel(T *panel, const T *b, const i64 *depths, i64 depth,
                                    i64 columns, i64 stride) {
    const int vectors = panel_vectors(columns), width = vectors * LANES;
    if (columns < width)
        for (i64 k = 1; k <= depth; k++) ((Vector *)panel)[k * vectors - 1] = (Vector){0};
    for (i64 k = 0, run; k < depth; k += run) {
        run = run_length(depths + k, depth - k);
        if (run >= LANES && columns >= LANES)
            copy_transposed(panel + k * width, width, b + depths[k], stride, columns, run);
        else
            for (i64 j = 0; j < columns; j++)
                for (i64 i = 0; i < run; i++) panel[(k + i) * width + j] = b[depths[k] + i + j * stride];
    }
}

/* Copies a block of b into panels, each at most TILE_COLUMNS wide and contiguous along depth. */
static void pack_block(T *panels, const T *b, const i64 *depths, i64 depth, i64 columns, i64 stride) {
    if (stride != 1) {
        for (i64 j = 0; j < columns; j += TILE_COLUMNS)
            pack_strided_panel(panels + j * depth, b + j * stride, depths, depth,
                               least(TILE_COLUMNS, columns - j), stride);
        return;
    }
    const i64 whole = columns - columns % TILE_COLUMNS;
    Vector *last = (Vector *)(panels + whole * depth);
    for (i64 k = 0; k < depth; k++) { /* Row by row, the order in which b lies in memory. */
        const T *row = b + depths[k];
        i64 j = 0;
        for (; j < whole; j += TILE_COLUMNS)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                ((Vector *)(panels + j * depth))[k * TILE_VECTORS + v] = ((const Vector *)(row + j))[v];
        for (; j + LANES <= columns; j += LANES) *last++ = *(const Vector *)(row + j);
        if (j < columns) *last++ = (Vector)load_tail(row + j, columns - j);
    }
}
