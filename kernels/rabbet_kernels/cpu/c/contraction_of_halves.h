/* What the products of halves share. Each band of a and each block of b is copied to the thread's
   scratch, and each band of c is rounded as soon as it is finished. The file that includes this one
   defines `copy_lines`, and how many depths that puts in each T. */
#pragma once
#include "conversion.h"
#include "halves.h"

typedef struct { T sums[MAX_KEPT_SUMS]; i64 rows[MAX_ROW_BLOCK + TILE_ROWS]; } KeptSums;

INLINE const ContractHalvesArgs *halves_args(const ContractTask *t) { return (const ContractHalvesArgs *)t->args; }

/* How many elements lie side by side in an operand, from that position of an index on. */
INLINE i64 run_at(const ProductIndex *index, int operand, i64 position) {
    const ProductAxis *last = ITEMS(index->axes) + index->axes.count - 1;
    return stride_in(last, operand) == 1 ? last->size - position % last->size : 1;
}

/* So many lines of halves, at those offsets from `first`. Each runs along the depth, or is one depth. */
typedef struct { const char *first, *end; const i64 *offsets; i64 count, length, format; int is_along_depth; } Lines;

/* What lies past the operand's end is in a seam (borders.py), which has room for a whole vector. */
INLINE const char *readable_in(Lines lines, const char *p, i64 bytes, Spare *spare) {
    return p >= lines.end ? p : readable(p, bytes, lines.end, spare);
}

INLINE Lines lines_of(const ContractTask *t, int operand, const i64 *offsets, i64 count, i64 length) {
    const Storage storage = operand == A ? halves_args(t)->a : halves_args(t)->b;
    return (Lines){t->operands[operand] + 2 * t->start[operand], t->operands[operand] + storage.end, offsets, count, length,
                   storage.format, (operand == A) != storage.is_transposed};
}

/* Where lines go, from their element `skipped` on. After each TILE_COLUMNS, a line goes on in the next panel. */
typedef struct { T *first; i64 line_stride, panel_stride, skipped; } Destination;

/* It writes whole vectors. */
OUT_OF_LINE void copy_lines(Destination to, Lines lines);

/* The same for lines along an `index`, from its position `first` on, which lie in runs. */
INLINE void copy_runs(T *to, i64 stride, Lines lines, int operand, const ProductIndex *index, i64 first, const i64 *offsets) {
    Lines run = lines;
    for (i64 j = 0; j < lines.length; j += run.length) {
        run.first = lines.first + 2 * offsets[j], run.length = least(run_at(index, operand, first + j), lines.length - j);
        copy_lines((Destination){to, stride, TILE_COLUMNS, j}, run);
    }
}

/* No tile does that, since the tiles store their sums in the scratch. */
INLINE void fetch_band_of_c(const ContractTask *t, i64 top, i64 rows) {
    const char *c = t->operands[C] + 2 * (t->start[C] + t->first_column);
    for (i64 i = 0; i < rows; i++)
        for (i64 j = 0; j < 2 * t->columns; j += CACHE_LINE) __builtin_prefetch(c + 2 * t->s->c_rows[top + i] + j, 1, 2);
}

/* The copy lies as a does: row by row, or depth by depth if a is transposed. */
static Fetches copy_band(const ContractTask *t, Block *band, i64 top, i64 k) {
    const ContractArgs *args = t->args;
    ConversionScratch *s = (ConversionScratch *)t->s;
    const i64 depth = band->depth;
    Fetches fetches = next_rows(band, t->operands[A] + 2 * t->start[A], 2);
    fetches.first.step *= WORD_DEPTHS, band->depth = ceil_div(depth, WORD_DEPTHS);
    if (halves_args(t)->a.is_transposed) {
        const i64 first = t->first_row + top, has_runs = run_at(&args->row, A, first) < band->rows;
        const i64 stride = (ceil_div(band->rows, LANES) + has_runs) * LANES;
        copy_runs(s->band, stride, lines_of(t, A, band->a_depths, depth, band->rows), A, &args->row, first, band->a_rows);
        use_copy(band, s, 1, stride);
    } else {
        copy_runs(s->band, COPY_STRIDE, lines_of(t, A, band->a_rows, band->rows, depth), A, &args->depth, k, band->a_depths);
        use_copy(band, s, COPY_STRIDE, 1);
    }
    if (t->store_c && k + depth == args->depth.size) fetch_band_of_c(t, top, band->rows);
    return fetches;
}

static NextBlock copy_panels(const ContractTask *t, Block *block, Depths at, i64 *panel_stride) {
    const ProductIndex *depth = &t->args->depth;
    ConversionScratch *s = (ConversionScratch *)t->s;
    const i64 across = t->args->b_column_stride, words = ceil_div(at.depth, WORD_DEPTHS), stride = *panel_stride = words * TILE_COLUMNS;
    i64 *depths = s->blocks.b_depths, next_depth;
    list_offsets(depth, B, at.k, at.depth, depths);
    list_offsets(depth, B, at.next_k, 1, &next_depth);
    const char *next = t->operands[B] + 2 * (t->start[B] + next_depth + at.next_column * across);
    block->b_stride = TILE_COLUMNS;
    if (!halves_args(t)->b.is_transposed) {
        Lines rows = lines_of(t, B, depths, at.depth, t->columns);
        rows.first += 2 * t->first_column;
        copy_lines((Destination){s->blocks.panels, TILE_COLUMNS, stride}, rows);
        return next_rows_of_b(next, 2 * WORD_DEPTHS * (depths[at.depth > 1] - depths[0]), 16, 1);
    }
    for (i64 j = 0; j < t->columns; j += LANES) {
        i64 columns[LANES];
        UNROLL for (int i = 0; i < LANES; i++) columns[i] = (t->first_column + j + i) * across;
        copy_runs(s->columns, COPY_STRIDE, lines_of(t, B, columns, least(LANES, t->columns - j), at.depth), B, depth, at.k, depths);
        place_columns(s->blocks.panels, stride, j, s->columns, words);
    }
    return next_columns_of_b(next, 2 * across, 16, WORD_DEPTHS);
}

INLINE void round_rows_as(const int format, const ContractTask *t, const Block *block, i64 top, i64 rows) {
    const i64 *c_rows = t->s->c_rows + (block->c_rows - t->sum_rows); /* The block's own, in the result. */
    for (i64 i = top, columns = block->columns; i < top + rows; i++) {
        char *to = t->operands[C] + 2 * (block->offset + c_rows[i]);
        const T *from = block->c + block->c_rows[i];
        for (i64 j = 0; j < columns; j += LANES) store_up_to(to, j, columns - j, format, load_float32(from + j));
    }
}

static void round_rows(const ContractTask *t, const Block *block, i64 top, i64 rows) {
    if (halves_args(t)->c_format == BFLOAT16) round_rows_as(BFLOAT16, t, block, top, rows);
    else round_rows_as(FLOAT16, t, block, top, rows);
}

/* Has the task convert each operand that is not of float32. */
INLINE void convert_halves(ContractTask *t, KeptSums *kept) {
    const ContractHalvesArgs *args = halves_args(t);
    if (args->a.format != PLAIN) t->pack_a = copy_band;
    if (args->b.format != PLAIN) t->pack_b = copy_panels;
    if (args->c_format == PLAIN) return;
    /* With one block along the depth, each band is done before the next starts. */
    const i64 kept_rows = t->args->depth_block < t->args->depth.size ? t->rows : t->args->band_rows;
    for (i64 i = 0, row = 0; i < t->rows; i++, row = row + 1 < kept_rows ? row + 1 : 0)
        kept->rows[i] = row * ceil_div(t->columns, LANES) * LANES;
    repeat_last_row(kept->rows, t->rows, TILE_ROWS);
    t->store_c = round_rows, t->sums = kept->sums, t->sum_rows = kept->rows;
}
