/* A product of any shape, a block at a time.

   The axes of batch, row and depth become small tables of offsets. So this is a matrix product in
   any layout, and also a direct convolution, which reads its input where it lies.

   While a tile multiplies, it fetches a share of what comes next: of b in a block's first rows,
   and of a in the others. */
#pragma once
#include "packing.h"
#include "panels.h"
#include "products.h"

/* Room for a whole square after the last depth, and for a row ahead of each panel. */
#define PANELS_OVERHANG (MAX_PACKED / 16)

#ifndef TILE_FETCHES
#define TILE_FETCHES 1 /* At each depth. */
#endif

typedef struct {
    T panels[MAX_PACKED + PANELS_OVERHANG], a_packed[MAX_DEPTH_BLOCK * TILE_ROWS];
    i64 a_packed_rows[TILE_ROWS], a_packed_depths[MAX_DEPTH_BLOCK];
    i64 a_rows[MAX_ROW_BLOCK + MAX_BAND_ROWS + SPARE_ROWS], c_rows[MAX_ROW_BLOCK + TILE_ROWS];
    i64 a_depths[2 * MAX_DEPTH_BLOCK], b_depths[2 * MAX_DEPTH_BLOCK]; /* A T may hold several depths. */
} ContractScratch;
_Static_assert(sizeof(ContractScratch) <= SCRATCH_BYTES, "a block must fit a thread's scratch");

/* The next block of b, which the tiles in the first `rows` rows fetch between them. */
typedef struct { Fetches first; i64 panel_shift, rows; } NextBlock;

/* Some depths of a task's columns, and where the thread most likely goes on. */
typedef struct { i64 k, depth, next_k, next_column; } Depths;

/* Where a block lies in the result. There is no epilogue until the last of the depth. */
typedef struct { int is_last; Epilogue epilogue; i64 row, column; } BlockEnding;

/* A block of the result. Its operands are of T, but for those that have a function here. */
typedef struct ContractTask ContractTask;
struct ContractTask {
    const ContractArgs *args;
    char *const *operands;
    ContractScratch *s;
    i64 a_size; /* The bytes of an element. */
    i64 item, part, start[3], first_row, first_column, rows, columns;
    /* Fills the panels, which are all TILE_COLUMNS wide, and sets how far apart they lie. */
    NextBlock (*pack_b)(const ContractTask *, Block *, Depths, i64 *panel_stride);
    /* Points the band at a copy of its rows, and returns what there is to fetch for the next. */
    Fetches (*pack_a)(const ContractTask *, Block *band, i64 top, i64 k);
    /* Takes the finished sums of some rows of a block, which have been kept at `sums`. */
    void (*store_c)(const ContractTask *, const Block *, i64 top, i64 rows);
    /* Does a block's first columns in some quicker way, and returns how many. */
    i64 (*shortcut)(const ContractTask *, const Block *, i64 panel_stride, NextBlock, BlockEnding);
    T *sums;
    const i64 *sum_rows;
};

INLINE void skip_results(Block *block, i64 columns) { block->c += columns, block->column += columns, block->offset += columns; }

/* Moves on by whole panels. */
INLINE void skip_columns(Block *block, i64 columns, i64 panel_stride) {
    block->panel += columns / TILE_COLUMNS * panel_stride, skip_results(block, columns);
}

/* A short last tile has its last row more than once, and stores the same sums for each. */
INLINE void contract_tile(const Block *block, i64 top, const int rows, const int vectors) {
    TileSums sums;
    EACH_LINE(__builtin_prefetch(block->c + line, 1));
    if (block->stages.operands[RESIDUAL]) EACH_LINE(__builtin_prefetch(block->stages.operands[RESIDUAL] + block->offset + line, 0, 2));
    multiply_tile(sums, rows, vectors, block->depth, block->a, listed(block->a_rows + top), listed(block->a_depths),
                  block->panel, block->b_stride, vector_stride(block), TILE_FETCHES, block->fetches.first, 0);
    finish_tile(block, top, sums, rows, vectors);
}

PANEL_FUNCTION(contract)

#define ROW_COLUMNS (ROW_VECTORS * LANES)
#define IN_PANELS(b, v) (b + v / TILE_VECTORS * panel_stride + v % TILE_VECTORS * across)

/* Unless it `is_whole`, the strip's first vector stands in for those beyond its end. */
INLINE void sum_row(TileSums sums, const Block *strip, i64 panel_stride, const int is_whole) {
    const T *a = strip->a + strip->a_rows[0], *b = strip->panel;
    const i64 across = vector_stride(strip);
    if (strip->b_stride > TILE_COLUMNS) panel_stride = TILE_COLUMNS; /* The strip's panels lie side by side. */
    i64 offsets[ROW_VECTORS];
    UNROLL for (int v = 0; v < ROW_VECTORS; v++) {
        const int is_real = is_whole || v * LANES < strip->columns;
        offsets[v] = is_real * IN_PANELS(0, v);
        sums[0][v] = FIRST_SUMS(b + is_real * (v / TILE_VECTORS * panel_stride + v % TILE_VECTORS * LANES));
    }
    for (i64 k = 0; k < strip->depth; k++, b += strip->b_stride)
        UNROLL for (int v = 0; v < ROW_VECTORS; v++)
            sums[0][v] = MULTIPLY_ADD(sums[0][v], a[strip->a_depths[k]], *(const Vector *)(b + offsets[v]));
}

/* One row has too few sums in a panel to keep the multipliers busy, so it takes a strip of several. */
OUT_OF_LINE void contract_row(const Block *strip, i64 panel_stride) {
    TileSums sums;
    sum_row(sums, strip, panel_stride, 1);
    finish_sums(strip, 0, sums, 1, ROW_VECTORS, 0);
}

OUT_OF_LINE void contract_end_of_row(Block strip, i64 panel_stride) {
    TileSums sums, one;
    Vector found[ROW_VECTORS];
    sum_row(sums, &strip, panel_stride, 0);
    UNROLL for (int v = 0; v < ROW_VECTORS; v++) found[v] = sums[0][v];
    for (i64 v = 0, left = strip.columns; left > 0; v++, left -= LANES, skip_results(&strip, LANES))
        one[0][0] = found[v], finish_sums(&strip, 0, one, 1, 1, least(left, LANES) % LANES);
}

/* Where a is transposed, each depth is a cache line of its own, and those evict each other. So a
   band's first tile copies them while it multiplies, and then points the band at that copy. */
OUT_OF_LINE void contract_and_pack(Block *band, ContractScratch *s) {
    TileSums sums;
    multiply_tile(sums, TILE_ROWS, TILE_VECTORS, band->depth, band->a + band->a_rows[0], strided(1), listed(band->a_depths),
                  band->panel, band->b_stride, vector_stride(band), 1, band->fetches.first, s->a_packed);
    finish_sums(band, 0, sums, TILE_ROWS, TILE_VECTORS, 0);
    band->a = s->a_packed, band->a_rows = s->a_packed_rows, band->a_depths = s->a_packed_depths;
}

/* Each tile fetches a stretch of the panel that takes the place of its own. */
INLINE NextBlock next_panels(const Block *block, const T *panels, i64 panel_stride) {
    const i64 bytes = block->b_stride * sizeof(T);
    if (vector_stride(block) != LANES)
        return (NextBlock){{{(const char *)panels, bytes}, vector_stride(block) * sizeof(T)}, panel_stride * sizeof(T), TILE_VECTORS * TILE_ROWS};
    const i64 tiles = least(ceil_div(block->rows, TILE_ROWS), 2 * ceil_div(bytes, CACHE_LINE));
    const i64 step = least(ceil_div(bytes, tiles), CACHE_LINE);
    return (NextBlock){{{(const char *)panels, step}, block->depth * step}, panel_stride * sizeof(T), tiles * TILE_ROWS};
}

/* Each tile fetches one cache line from each of the block's runs, which are `stride` apart. */
INLINE NextBlock next_runs(const Block *block, const T *b, i64 length, i64 stride) {
    const i64 panels = ceil_div(block->columns, TILE_COLUMNS), tiles = ceil_div(length, panels * LINE_ELEMENTS);
    return (NextBlock){{{(const char *)b, stride * sizeof(T)}, panels * CACHE_LINE}, CACHE_LINE, tiles * TILE_ROWS};
}

/* What the next band will read of a, whose elements have that size. If that is not one stretch, it
   is fetched at once. */
INLINE Fetches next_rows(const Block *band, const char *a, i64 size) {
    const i64 rows = band->rows, depth = band->depth, *starts = band->a_rows, *depths = band->a_depths;
    /* It goes by a row and by depths that seldom lie in a seam, as a band's first and last often do. */
    const i64 row = rows > 2 ? rows - 3 : rows - 1, k = depth > 3 ? 2 : 0;
    const i64 advance = starts[row + rows] - starts[row], stride = depths[k + (depth > 1)] - depths[k];
    if (advance == rows && stride * size > CACHE_LINE) /* a is transposed. */
        return (Fetches){{a + (starts[0] + depths[k] - k * stride) * size + 2 * CACHE_LINE, stride * size}, TILE_ROWS * size};
    if (advance >= 0 && advance <= rows * depth) {
        const i64 step = ceil_div(advance * TILE_ROWS * size, rows * depth);
        return (Fetches){{a + (starts[row] + (rows - 1 - row) * advance / rows + depths[depth - 1]) * size, step}, step * depth};
    }
    if (depths[depth - 1] - depths[0] == depth - 1)
        for (i64 i = rows; i < 2 * rows; i++)
            for (i64 j = 0; j < depth * size; j += CACHE_LINE) __builtin_prefetch(a + (starts[i] + depths[0]) * size + j, 0, 2);
    return (Fetches){{(const char *)band->panel}};
}

/* Finds a block of b where it lies, or else packs it. */
INLINE NextBlock find_panels(const ContractTask *t, Block *block, Depths at, i64 *panel_stride) {
    const ContractArgs *args = t->args;
    const T *b = (const T *)t->operands[B] + t->start[B];
    if ((*panel_stride = args->b_panels.panel)) {
        block->panel = b + t->first_column / TILE_COLUMNS * *panel_stride + at.k * block->b_stride;
        const T *panels = b + at.next_column / TILE_COLUMNS * *panel_stride + at.next_k * block->b_stride;
        const int is_dense = block->b_stride > 0 && block->b_stride <= TILE_COLUMNS;
        return is_dense ? next_panels(block, panels, *panel_stride) : next_runs(block, panels, t->columns, block->b_stride);
    }
    const i64 stride = args->b_column_stride;
    i64 next_depth, *depths = t->s->b_depths;
    list_offsets(&args->depth, B, at.next_k, 1, &next_depth);
    list_offsets(&args->depth, B, at.k, at.depth, depths);
    pack_block(t->s->panels, b + t->first_column * stride, depths, at.depth, t->columns, stride);
    *panel_stride = TILE_COLUMNS * at.depth;
    const T *corner = b + at.next_column * stride + next_depth;
    return stride == 1 ? next_runs(block, corner, t->columns, depths[at.depth > 1] - depths[0])
                       : next_runs(block, corner, at.depth, stride);
}

INLINE void skip_fetches(NextBlock *next, i64 columns) { next->first.first.at += columns / TILE_COLUMNS * next->panel_shift; }

INLINE void contract_block(const ContractTask *t, const Block *block, i64 k, i64 panel_stride, NextBlock next, BlockEnding ending) {
    const i64 band_rows = t->args->band_rows, is_copied = t->pack_a || t->store_c || t->args->packs_a;
    for (i64 i = 0, rows; i < block->rows; i += rows) {
        rows = block->rows - i > band_rows + !is_copied * SPARE_ROWS ? band_rows : block->rows - i;
        Block band = *block;
        band.rows = rows, band.a_rows += i, band.c_rows += i, band.column = ending.column;
        Fetches fetches = t->pack_a ? t->pack_a(t, &band, i, k) : next_rows(&band, (const char *)band.a, sizeof(T));
        if (i < next.rows) fetches = next.first, fetches.first.at += i / TILE_ROWS * fetches.shift;
        const int packs = t->args->packs_a && run_length(band.a_rows, TILE_ROWS) == TILE_ROWS && block->columns > TILE_COLUMNS;
        const i64 width = band.rows == 1 && band.b_stride ? ROW_COLUMNS : TILE_COLUMNS;
        for (i64 j = 0; j < block->columns; j += width, skip_columns(&band, width, panel_stride)) {
            band.columns = least(width, block->columns - j), band.fetches = fetches;
            band.b_stride = block->b_stride ? block->b_stride : panel_vectors(band.columns) * LANES;
            if (band.columns == ROW_COLUMNS) contract_row(&band, panel_stride);
            else if (width == ROW_COLUMNS) contract_end_of_row(band, panel_stride);
            else if (packs && !j) contract_and_pack(&band, t->s);
            else contract_panel(&band);
            if (i < next.rows) fetches.first.at += next.panel_shift;
            else fetches.first.step = 0;
        }
        if (ending.is_last && t->store_c) t->store_c(t, block, i, rows);
        if (ending.epilogue && !block->stages.are_used)
            run_epilogue(ending.epilogue, ending.row + i, ending.column, band.rows, block->columns);
    }
}

INLINE ContractTask start_contracting(const ContractArgs *args, char *const *operands, i64 a_size, i64 task, ContractScratch *s) {
    ContractTask t = {args, skip_pieces(&args->row, skip_pieces(&args->depth, operands)), s, a_size};
    const i64 neighbour = take_piece(args->interleaved, &task);
    t.first_column = take_piece(args->column_blocks.pieces, &task) * args->column_blocks.size;
    t.first_row = take_piece(args->row_blocks.pieces, &task) * args->row_blocks.size;
    t.part = take_piece(args->parts.pieces, &task), t.item = task + neighbour;
    t.columns = least(args->column_blocks.size, args->columns - t.first_column);
    t.rows = least(args->row_blocks.size, args->row.size - t.first_row);
    batch_offsets(&args->batch, t.item, t.start);
    list_offsets_of_a(&args->row, t.operands, a_size, t.first_row, t.rows, s->a_rows);
    list_offsets(&args->row, C, t.first_row, t.rows, s->c_rows);
    repeat_last_row(s->a_rows, t.rows, args->band_rows + SPARE_ROWS); /* Also in the next band. */
    repeat_last_row(s->c_rows, t.rows, TILE_ROWS);
    if (args->packs_a) count_up(s->a_packed_rows, TILE_ROWS, 0, 1), count_up(s->a_packed_depths, args->depth_block, 0, TILE_ROWS);
    return t;
}

/* `result` is the operand c, which the epilogue follows. */
INLINE int contract_depths(const ContractTask *t, char *const *result) {
    const ContractArgs *args = t->args;
    const Epilogue epilogue = result + 1;
    const i64 offset = t->start[C] + t->part * args->c_part_stride + t->first_column;
    Block block = {(const T *)t->operands[A] + t->start[A], t->s->panels, (T *)*result + offset, t->s->a_rows, t->s->c_rows,
                   t->s->a_depths, t->rows, t->columns, .b_stride = args->b_panels.depth, .offset = offset,
                   .own_stride = args->b_panels.panel};
    if (t->store_c) block.c = t->sums, block.c_rows = t->sum_rows;
    const i64 first = t->part * args->parts.size, end = least(args->depth.size, first + args->parts.size);
    for (i64 k = first; k < end; k += block.depth, block.accumulate = 1) {
        block.depth = least(args->depth_block, end - k);
        list_offsets_of_a(&args->depth, t->operands, t->a_size, k, block.depth, t->s->a_depths);
        /* After its last block, a thread most often goes on to the next columns. */
        const int is_last = k + block.depth == end;
        const Depths at = {k, block.depth, is_last ? first : k + block.depth, t->first_column + is_last * t->columns};
        i64 panel_stride;
        NextBlock next = t->pack_b ? t->pack_b(t, &block, at, &panel_stride) : find_panels(t, &block, at, &panel_stride);
        if (at.next_column >= args->columns) next.rows = 0;
        BlockEnding ending = {is_last};
        if (is_last && has_epilogue(epilogue)) {
            block.stages = stages_of(epilogue);
            ending = (BlockEnding){1, epilogue, t->start[C] / args->result_columns + t->first_row,
                                   t->start[C] % args->result_columns + t->first_column};
        }
        Block rest = block;
        const i64 done = t->shortcut ? t->shortcut(t, &block, panel_stride, next, ending) : 0;
        skip_columns(&rest, done, panel_stride), skip_fetches(&next, done), rest.columns -= done, ending.column += done;
        if (rest.columns) contract_block(t, &rest, k, panel_stride, next, ending);
    }
    return 0;
}
