/* A product of any shape, a block at a time.

   The axes of batch, row and depth become small tables of offsets. So this is a matrix product in
   any layout, and also a direct convolution, which reads its input where it lies.

   While a tile multiplies, it fetches a share of what comes next: of b in a block's first strips of
   tiles, and of a in the others. */
#include "epilogue.h"
#include "microkernel.h"
#include "products.h"

#define LINE_ELEMENTS ((i64)(CACHE_LINE / sizeof(T)))

typedef T Quartet __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T))));

typedef struct {
    T panels[MAX_PACKED], a_packed[MAX_DEPTH_BLOCK * TILE_ROWS];
    i64 a_packed_rows[TILE_ROWS], a_packed_depths[MAX_DEPTH_BLOCK];
    i64 a_rows[MAX_ROW_BLOCK + 2 * TILE_ROWS], c_rows[MAX_ROW_BLOCK + TILE_ROWS];
    i64 a_depths[MAX_DEPTH_BLOCK], b_depths[MAX_DEPTH_BLOCK];
} ContractScratch;
_Static_assert(sizeof(ContractScratch) <= SCRATCH_BYTES, "a block must fit a thread's scratch");

/* The vectors in a panel that has `columns` columns left to cover. */
INLINE int panel_vectors(i64 columns) { return (columns + LANES - 1) / LANES; }

INLINE void transpose_quartets(T *to, i64 to_stride, const T *from, i64 from_stride) {
    Quartet in[4], mixed[4];
    UNROLL for (int i = 0; i < 4; i++) in[i] = *(const Quartet *)(from + i * from_stride);
    UNROLL for (int i = 0; i < 4; i += 2) {
        mixed[i] = (Quartet){in[i][0], in[i + 1][0], in[i][1], in[i + 1][1]};
        mixed[i + 1] = (Quartet){in[i][2], in[i + 1][2], in[i][3], in[i + 1][3]};
    }
    UNROLL for (int i = 0; i < 2; i++) {
        Quartet low = mixed[i], high = mixed[i + 2];
        *(Quartet *)(to + 2 * i * to_stride) = (Quartet){low[0], low[1], high[0], high[1]};
        *(Quartet *)(to + (2 * i + 1) * to_stride) = (Quartet){low[2], low[3], high[2], high[3]};
    }
}

OUT_OF_LINE void pack_strided_panel(T *panel, const T *b, const i64 *depths, i64 depth,
                                    i64 columns, i64 stride) {
    const int vectors = panel_vectors(columns), width = vectors * LANES;
    if (columns < width)
        for (i64 i = 0; i < depth * vectors; i++) ((Vector *)panel)[i] = (Vector){0};
    for (i64 k = 0; k < depth;) {
        int adjacent = k + 4 <= depth;
        for (int i = 1; adjacent && i < 4; i++) adjacent = depths[k + i] == depths[k] + i;
        i64 j = 0, end = k + (adjacent ? 4 : 1);
        for (; adjacent && j + 4 <= columns; j += 4)
            transpose_quartets(panel + k * width + j, width, b + depths[k] + j * stride, stride);
        for (; k < end; k++)
            for (i64 rest = j; rest < columns; rest++)
                panel[k * width + rest] = b[depths[k] + rest * stride];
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

typedef struct {
    const T *a, *panel;
    T *c;
    const i64 *a_rows, *c_rows, *a_depths;
    i64 rows, columns, depth, b_stride;
    int accumulate;
    Lookahead ahead;
} Tile;

INLINE void contract_tile(const Tile *tile, const int rows, const int vectors) {
    TileSums sums;
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < vectors * LANES; j += LINE_ELEMENTS)
            __builtin_prefetch(tile->c + tile->c_rows[i] + j, 1);
    multiply_tile_fetching(sums, rows, vectors, tile->depth, tile->a, listed(tile->a_rows),
                           listed(tile->a_depths), tile->panel, tile->b_stride, 1, tile->ahead);
    store_tile(sums, rows, vectors, tile->rows, tile->columns % LANES, tile->c, listed(tile->c_rows),
               tile->accumulate);
}

#define DEFINE_TILE(vectors)                                                            \
    OUT_OF_LINE void contract_##vectors(const Tile *tile) {                             \
        if (tile->rows > TILE_ROWS / 2) contract_tile(tile, TILE_ROWS, vectors);        \
        else contract_tile(tile, TILE_ROWS / 2, vectors);                               \
    }
DEFINE_TILE(1) DEFINE_TILE(2)
#if TILE_VECTORS == 2
static void (*const contract_vectors[])(const Tile *) = {contract_1, contract_2};
#else
DEFINE_TILE(3) DEFINE_TILE(4)
static void (*const contract_vectors[])(const Tile *) = {contract_1, contract_2, contract_3, contract_4};
#endif

/* Where a is transposed, each depth is a cache line of its own, and those evict each other. */
OUT_OF_LINE void pack_if_transposed(Tile *tile, ContractScratch *s) {
    for (int i = 0; i < TILE_ROWS; i++) {
        if (tile->a_rows[i] != tile->a_rows[0] + i) return;
        s->a_packed_rows[i] = i;
    }
    for (i64 k = 0, depth = tile->depth; k < depth; k++) {
        const T *from = tile->a + tile->a_rows[0] + tile->a_depths[k];
        __builtin_prefetch(from + 2 * TILE_ROWS, 0, 2);
        __builtin_memcpy(s->a_packed + k * TILE_ROWS, from, TILE_ROWS * sizeof(T));
        s->a_packed_depths[k] = k * TILE_ROWS;
    }
    tile->a = s->a_packed, tile->a_rows = s->a_packed_rows, tile->a_depths = s->a_packed_depths;
}

/* The next block of b, which the first `strips` strips of tiles fetch between them. In bytes. */
typedef struct { Lookahead first; i64 per_panel, per_strip, strips; } NextBlock;

/* Each tile fetches a stretch of the panel that takes the place of its own. */
INLINE NextBlock next_panels(const Tile *block, const T *panels, i64 panel_stride) {
    const i64 bytes = block->b_stride * sizeof(T);
    const i64 strips = least(ceil_div(block->rows, TILE_ROWS), 2 * ceil_div(bytes, CACHE_LINE));
    const i64 step = least(ceil_div(bytes, strips), CACHE_LINE);
    return (NextBlock){{(const char *)panels, step}, panel_stride * sizeof(T), block->depth * step, strips};
}

/* Each tile fetches one cache line from each of the block's runs, which are `stride` apart. */
INLINE NextBlock next_runs(const Tile *block, const T *b, i64 length, i64 stride) {
    const i64 panels = ceil_div(block->columns, TILE_COLUMNS), lines = ceil_div(length, LINE_ELEMENTS);
    return (NextBlock){{(const char *)b, stride * sizeof(T)}, CACHE_LINE, panels * CACHE_LINE, ceil_div(lines, panels)};
}

/* What the next strip of tiles will read of a. If that is not one stretch, it is fetched at once. */
INLINE Lookahead next_rows(const Tile *tile) {
    const i64 depth = tile->depth, *rows = tile->a_rows, *depths = tile->a_depths;
    const i64 advance = rows[2 * TILE_ROWS - 1] - rows[TILE_ROWS - 1];
    const i64 stride = depths[depth > 1] - depths[0];
    if (advance == TILE_ROWS && stride > LINE_ELEMENTS) /* a is transposed. */
        return (Lookahead){(const char *)(tile->a + rows[0] + depths[0] + 2 * LINE_ELEMENTS), stride * sizeof(T)};
    if (advance >= 0 && advance <= TILE_ROWS * depth)
        return (Lookahead){(const char *)(tile->a + rows[TILE_ROWS - 1] + depths[depth - 1]),
                           ceil_div(advance * sizeof(T), depth)};
    if (depths[depth - 1] - depths[0] == depth - 1)
        for (i64 k = 0; k < depth; k += LINE_ELEMENTS)
            UNROLL for (int i = TILE_ROWS; i < 2 * TILE_ROWS; i++)
                __builtin_prefetch(tile->a + rows[i] + depths[k], 0, 2);
    return (Lookahead){(const char *)tile->panel, 0};
}

/* Where a block lies in the result. There is no epilogue until the last of the depth. */
typedef struct { Epilogue epilogue; i64 row, column; } BlockEnding;
#define EPILOGUE_ELEMENTS 1024 /* Enough to repay a call. */

/* `block` is a tile that spans the whole block. */
static void contract_block(const Tile *block, i64 panel_stride, NextBlock next, BlockEnding ending,
                           ContractScratch *s) {
    for (i64 i = 0, strip = 0, finished = 0; i < block->rows; i += TILE_ROWS, strip++) {
        Tile tile = *block;
        tile.rows = least(TILE_ROWS, block->rows - i), tile.a_rows += i, tile.c_rows += i;
        const Lookahead of_a = next_rows(&tile);
        const char *of_b = next.first.at + strip * next.per_strip;
        if (block->columns > 4 * TILE_COLUMNS && block->depth > 64) pack_if_transposed(&tile, s);
        for (i64 j = 0; j < block->columns; j += TILE_COLUMNS, of_b += next.per_panel) {
            tile.columns = least(TILE_COLUMNS, block->columns - j);
            const int vectors = panel_vectors(tile.columns);
            tile.b_stride = block->b_stride ? block->b_stride : vectors * LANES;
            tile.ahead = strip < next.strips ? (Lookahead){of_b, next.first.step} : (Lookahead){of_a.at, j ? 0 : of_a.step};
            contract_vectors[vectors - 1](&tile);
            tile.panel += panel_stride, tile.c += TILE_COLUMNS;
        }
        const i64 waiting = i + tile.rows - finished;
        if (ending.epilogue && (waiting * block->columns >= EPILOGUE_ELEMENTS || i + tile.rows == block->rows)) {
            run_epilogue(ending.epilogue, ending.row + finished, ending.column, waiting, block->columns);
            finished += waiting;
        }
    }
}

KERNEL(contract, ContractArgs) {
    const ProductIndex *row = &args->row, *depth = &args->depth;
    const i64 neighbour = take_piece(args->interleaved, &task);
    const i64 first_column = take_piece(args->column_blocks.pieces, &task) * args->column_blocks.size;
    const i64 first_row = take_piece(args->row_blocks.pieces, &task) * args->row_blocks.size;
    const i64 part = take_piece(args->parts.pieces, &task);
    const i64 columns = least(args->column_blocks.size, args->columns - first_column);
    const i64 rows = least(args->row_blocks.size, row->size - first_row);

    i64 start[3];
    batch_offsets(&args->batch, task + neighbour, start);
    const T *b = (const T *)operands[B] + start[B];
    T *c = (T *)operands[C] + start[C] + part * args->c_part_stride + first_column;
    const Epilogue epilogue = operands + 3;

    ContractScratch *s = scratch;
    list_offsets(row, A, first_row, rows, s->a_rows);
    list_offsets(row, C, first_row, rows, s->c_rows);
    /* A short last tile computes its spare rows from real memory, and drops them. */
    for (int i = 0; i < 2 * TILE_ROWS; i++) s->a_rows[rows + i] = s->a_rows[rows - 1];
    for (int i = 0; i < TILE_ROWS; i++) s->c_rows[rows + i] = s->c_rows[rows - 1];

    Tile block = {(const T *)operands[A] + start[A], s->panels, c, s->a_rows, s->c_rows, s->a_depths,
                  rows, columns, .b_stride = args->b_panels.depth};
    const i64 first = part * args->parts.size, end = least(depth->size, first + args->parts.size);
    for (i64 k = first; k < end; k += block.depth, block.accumulate = 1) {
        block.depth = least(args->depth_block, end - k);
        list_offsets(depth, A, k, block.depth, s->a_depths);
        /* After its last block, a thread most often goes on to the next columns. */
        const int is_last = k + block.depth == end;
        const i64 next_k = is_last ? first : k + block.depth, next_column = first_column + is_last * columns;
        const i64 stride = args->b_column_stride;
        i64 panel_stride = args->b_panels.panel, next_depth;
        list_offsets(depth, B, next_k, 1, &next_depth);
        NextBlock next = {0};
        if (panel_stride) {
            block.panel = b + first_column / TILE_COLUMNS * panel_stride + k * block.b_stride;
            const T *panels = b + next_column / TILE_COLUMNS * panel_stride + next_k * block.b_stride;
            next = block.b_stride > TILE_COLUMNS ? next_runs(&block, panels, columns, block.b_stride)
                                                 : next_panels(&block, panels, panel_stride);
        } else {
            list_offsets(depth, B, k, block.depth, s->b_depths);
            pack_block(s->panels, b + first_column * stride, s->b_depths, block.depth, columns, stride);
            panel_stride = TILE_COLUMNS * block.depth;
            const T *corner = b + next_column * stride + next_depth;
            next = stride == 1 ? next_runs(&block, corner, columns, s->b_depths[block.depth > 1] - s->b_depths[0])
                               : next_runs(&block, corner, block.depth, stride);
        }
        if (next_column >= args->columns) next.strips = 0;
        BlockEnding ending = {0};
        if (is_last && has_epilogue(epilogue))
            ending = (BlockEnding){epilogue, start[C] / args->result_columns + first_row,
                                   start[C] % args->result_columns + first_column};
        contract_block(&block, panel_stride, next, ending, s);
    }
    return 0;
}
