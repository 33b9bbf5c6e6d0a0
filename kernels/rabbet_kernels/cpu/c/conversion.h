/* What the products share that convert their operands to T, a band or a panel at a time. */
#pragma once
#include "contraction.h"

#define COPY_STRIDE (MAX_DEPTH_BLOCK + 16) /* Of a row or a column. It keeps them in different sets of the cache. */

typedef struct {
    ContractScratch blocks;
    T band[(MAX_BAND_ROWS + LANES) * COPY_STRIDE], columns[LANES * COPY_STRIDE];
    i64 band_rows[MAX_BAND_ROWS + TILE_ROWS], band_depths[MAX_DEPTH_BLOCK];
} ConversionScratch;

/* A whole vector is read wherever the operand has room for it, even if fewer lanes are wanted. At
   the operand's `end` it is read from a copy, which zeros fill up. */
typedef struct { char bytes[VECTOR_BYTES]; } Spare;

OUT_OF_LINE const char *copy_last_bytes(const char *p, const char *end, Spare *spare) {
    *spare = (Spare){0};
    for (i64 i = 0; p + i < end; i++) spare->bytes[i] = p[i];
    return spare->bytes;
}

INLINE const char *readable(const char *p, i64 bytes, const char *end, Spare *spare) {
    return __builtin_expect(p + bytes <= end, 1) ? p : copy_last_bytes(p, end, spare);
}

/* Points the band at its copy. */
INLINE void use_copy(Block *band, ConversionScratch *s, i64 row_stride, i64 depth_stride) {
    for (i64 i = 0; i < band->rows; i++) s->band_rows[i] = i * row_stride;
    repeat_last_row(s->band_rows, band->rows, TILE_ROWS);
    const i64 last = band->depth - 1;
    if (band->a_rows == s->blocks.a_rows || s->band_depths[last] != last * depth_stride)
        for (i64 k = 0; k <= last; k++) s->band_depths[k] = k * depth_stride;
    band->a = s->band, band->a_rows = s->band_rows, band->a_depths = s->band_depths;
}

/* Moves LANES columns into their place, from `column` on. It may run into the next panel. */
INLINE void place_columns(T *panels, i64 panel_stride, i64 column, const T *columns, i64 depth) {
    T *to = panels + column / TILE_COLUMNS * panel_stride + column % TILE_COLUMNS;
    for (i64 k = 0; k < depth; k += LANES) copy_square_transposed(to + k * TILE_COLUMNS, TILE_COLUMNS, columns + k, COPY_STRIDE);
}

/* The next block of a b whose rows are contiguous, and lie `stride` bytes apart. Each T stands for
   so many `depths`, and each column takes so many `bits`. */
INLINE NextBlock next_rows_of_b(const char *corner, i64 stride, i64 bits, i64 depths) {
    const i64 panel = TILE_COLUMNS * bits / 8, tiles = depths > 1 ? depths : ceil_div(panel, CACHE_LINE);
    return (NextBlock){{{corner, depths * stride}, depths > 1 ? stride : CACHE_LINE}, panel, tiles * TILE_ROWS};
}

/* The same if its columns are. Each tile fetches one of them. */
INLINE NextBlock next_columns_of_b(const char *corner, i64 stride, i64 bits, i64 depths) {
    return (NextBlock){{{corner, ceil_div(bits * depths, 8)}, stride}, TILE_COLUMNS * stride, TILE_COLUMNS * TILE_ROWS};
}
