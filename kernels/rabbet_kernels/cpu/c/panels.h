/* What the kernels that go down a panel of columns, tile by tile, have in common. */
#pragma once
#include "stages.h"

#define LINE_ELEMENTS ((i64)(CACHE_LINE / sizeof(T)))

/* What a column of tiles fetches. Each tile starts `shift` bytes after the one above. */
typedef struct { Lookahead first; i64 shift; } Fetches;

/* Some rows of a, times some panels of b. */
typedef struct {
    const T *a, *panel;
    T *c;
    const i64 *a_rows, *c_rows, *a_depths;
    i64 rows, columns, depth, b_stride;
    int accumulate;
    Fetches fetches;
    Stages stages;
    i64 column, offset; /* Of `c` in the result, for the stages. */
    i64 own_stride;     /* Of the panels of b, if it is read where it lies. */
} Block;

INLINE i64 vector_stride(const Block *block) {
    return SPLITS_PANELS && block->own_stride ? block->own_stride / TILE_VECTORS : LANES;
}

/* Runs a statement with the offset of each cache `line` of a tile of c. */
#define EACH_LINE(statement)                                              \
    UNROLL for (int i = 0; i < rows; i++)                                 \
        UNROLL for (int j = 0; j < vectors * LANES; j += LINE_ELEMENTS) { \
            const i64 line = block->c_rows[top + i] + j;                  \
            statement;                                                    \
        }

/* The last vector of each row has only `tail` lanes, unless that is 0. */
INLINE void finish_sums(const Block *block, i64 top, TileSums sums, const int rows, const int vectors, i64 tail) {
    const Offsets c_rows = listed(block->c_rows + top);
    if (block->accumulate) add_to_tile(sums, rows, vectors, rows, tail, block->c, c_rows);
    run_stages(&block->stages, sums, rows, vectors, tail, block->column, block->offset, c_rows);
    store_tile(sums, rows, vectors, rows, tail, block->c, c_rows, 0);
}

INLINE void finish_tile(const Block *block, i64 top, TileSums sums, const int rows, const int vectors) {
    __asm__("" : "+r"(block)); /* Or GCC would spill the prefetched addresses, to use them again. */
#ifdef __AVX512F__ /* Its masks cost nothing, and code with no branch for them compiles sooner. */
    finish_sums(block, top, sums, rows, vectors, ((block->columns - 1) & (LANES - 1)) + 1);
#else
    finish_sums(block, top, sums, rows, vectors, block->columns & (LANES - 1));
#endif
}

/* The last row stands in for those beyond it, in a short tile. */
INLINE void repeat_last_row(i64 *offsets, i64 rows, i64 times) {
    for (i64 i = 0; i < times; i++) offsets[rows + i] = offsets[rows - 1];
}

/* The others go into one or two short tiles, which still have sums enough to keep the multipliers busy. */
#define SHORT_ROWS 4
#define SPARE_ROWS (2 * SHORT_ROWS - TILE_ROWS) /* Those two have so many more than a whole one. */
INLINE i64 rows_of_whole_tiles(i64 rows) {
    const i64 rest = (unsigned)rows % TILE_ROWS;
    return rest > SHORT_ROWS ? rows : rows - rest - (rest && rest <= SPARE_ROWS) * TILE_ROWS;
}

typedef void PanelFunction(Block *block);

/* Defines `name`_panel, which runs `name`_tile down a block that is at most one panel wide.
   Other kernels reach it as `name`_any_panel. */
#define PANEL_FUNCTION(name)                                                                \
    DOWN_PANEL(name, 1) DOWN_PANEL(name, 2) IF_WIDE(DOWN_PANEL(name, 3) DOWN_PANEL(name, 4)) \
    static void name##_panel(Block *block) {                                                \
        IF_WIDE(if (block->columns > 3 * LANES) name##_4(block); else)                      \
        IF_WIDE(if (block->columns > 2 * LANES) name##_3(block); else)                      \
        if (block->columns > LANES) name##_2(block); else name##_1(block);                  \
    }                                                                                       \
    LINKAGE void EXPORTED(name##_any_panel)(Block *block) { name##_panel(block); }
#define DOWN_PANEL(name, vectors)                                                          \
    OUT_OF_LINE void name##_##vectors(Block *block) {                                      \
        i64 top = 0;                                                                       \
        for (const i64 end = rows_of_whole_tiles(block->rows); top < end; top += TILE_ROWS) { \
            __asm__("" : "+r"(top)); /* Or GCC would keep a copy for each row. */          \
            name##_tile(block, top, TILE_ROWS, vectors);                                   \
            block->fetches.first.at += block->fetches.shift;                               \
        }                                                                                  \
        for (; top < block->rows; top += SHORT_ROWS) name##_tile(block, top, SHORT_ROWS, vectors); \
    }
#if TILE_VECTORS == 2
#define IF_WIDE(...)
#else
#define IF_WIDE(...) __VA_ARGS__
#endif
