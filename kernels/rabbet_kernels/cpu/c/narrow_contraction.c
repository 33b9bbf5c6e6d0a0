/* Products in float32 of operands that are stored in fewer bits. Each band of a and each block of b
   becomes floats in the thread's scratch, and each band of c is rounded as soon as it is finished. */
#include "conversion.h"
#include "decoding.h"
#include "halves.h"
#include "zeros.h"

typedef struct {
    union { ConversionScratch copies; SparseScratch sparse; };
    union {
        struct { T sums[MAX_KEPT_SUMS]; i64 sum_rows[MAX_ROW_BLOCK + TILE_ROWS]; };
        struct { Decoder decoder; Vector line[MAX_LENGTH / LANES]; };
    };
} NarrowScratch;
_Static_assert(sizeof(NarrowScratch) <= SCRATCH_BYTES, "a block must fit a thread's scratch");

INLINE const ContractHalvesArgs *halves_args(const ContractTask *t) { return (const ContractHalvesArgs *)t->args; }

INLINE StoredA stored_a(const ContractTask *t) {
    const i64 format = halves_args(t)->a.format;
    return (StoredA){t->operands[A] + t->start[A] * (format == PLAIN ? sizeof(T) : 2), format};
}

INLINE Vector vector_of_a(StoredA a, i64 offset) { return load_floats(a.first, offset, a.format); }

INLINE T element_of_a(StoredA a, i64 offset) {
    if (a.format == PLAIN) return ((const T *)a.first)[offset];
    const unsigned short *half = (const unsigned short *)a.first + offset;
    return (a.format == BFLOAT16 ? splat_bfloat16(half) : splat_float16(half))[0];
}

/* How many elements lie side by side in an operand, from that position of an index on. */
INLINE i64 run_at(const ProductIndex *index, int operand, i64 position) {
    const ProductAxis *last = ITEMS(index->axes) + index->axes.count - 1;
    return stride_in(last, operand) == 1 ? last->size - position % last->size : 1;
}

/* Where lines of floats go. After each TILE_COLUMNS, a line goes on in the next panel. */
typedef struct { T *first; i64 line_stride, panel_stride; } Destination;

INLINE void widen_lines_as(const int format, Destination to, const char *from, const i64 *lines, i64 count, i64 length, const char *end) {
    Spare spare;
    for (i64 i = 0; i < count; i++, to.first += to.line_stride) {
        const char *line = from + 2 * lines[i];
        T *panel = to.first;
        i64 j = 0;
        for (; j + TILE_COLUMNS <= length; j += TILE_COLUMNS, panel += to.panel_stride)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) ((Vector *)panel)[v] = load_floats(line, j + v * LANES, format);
        for (; j < length; j += LANES, panel += LANES)
            *(Vector *)panel = load_floats(readable(line + 2 * j, 2 * LANES, end, &spare), 0, format);
    }
}

/* So many lines of an operand, at those offsets from `corner`. It writes whole vectors. */
OUT_OF_LINE void widen_lines(const ContractTask *t, int operand, Destination to, i64 corner, const i64 *lines, i64 count, i64 length) {
    const Storage storage = operand == A ? halves_args(t)->a : halves_args(t)->b;
    const char *from = t->operands[operand] + 2 * (t->start[operand] + corner), *end = t->operands[operand] + storage.end;
    if (storage.format == BFLOAT16) widen_lines_as(BFLOAT16, to, from, lines, count, length, end);
    else widen_lines_as(FLOAT16, to, from, lines, count, length, end);
}

/* The same for lines along an `index`, from its position `first` on, which lie in runs. */
INLINE void widen_runs(const ContractTask *t, int operand, T *to, i64 stride, const i64 *lines, i64 count,
                       const ProductIndex *index, i64 first, const i64 *offsets, i64 length) {
    for (i64 j = 0, run; j < length; j += run) {
        run = least(run_at(index, operand, first + j), length - j);
        widen_lines(t, operand, (Destination){to + j, stride, TILE_COLUMNS}, offsets[j], lines, count, run);
    }
}

/* No tile does that, since the tiles store their sums in the scratch. */
INLINE void fetch_band_of_c(const ContractTask *t, i64 top, i64 rows) {
    const char *c = t->operands[C] + 2 * (t->start[C] + t->first_column);
    for (i64 i = 0; i < rows; i++)
        for (i64 j = 0; j < 2 * t->columns; j += CACHE_LINE) __builtin_prefetch(c + 2 * t->s->c_rows[top + i] + j, 1, 2);
}

/* The copy lies as a does: row by row, or depth by depth if a is transposed. */
static Fetches widen_band(const ContractTask *t, Block *band, i64 top, i64 k) {
    const ContractArgs *args = t->args;
    ConversionScratch *s = (ConversionScratch *)t->s;
    const Fetches fetches = next_rows(band, t->operands[A] + 2 * t->start[A], 2);
    if (halves_args(t)->a.is_transposed) {
        const i64 first = t->first_row + top, has_runs = run_at(&args->row, A, first) < band->rows;
        const i64 stride = (ceil_div(band->rows, LANES) + has_runs) * LANES;
        widen_runs(t, A, s->band, stride, band->a_depths, band->depth, &args->row, first, band->a_rows, band->rows);
        use_copy(band, s, 1, stride);
    } else {
        widen_runs(t, A, s->band, COPY_STRIDE, band->a_rows, band->rows, &args->depth, k, band->a_depths, band->depth);
        use_copy(band, s, COPY_STRIDE, 1);
    }
    if (t->store_c && k + band->depth == args->depth.size) fetch_band_of_c(t, top, band->rows);
    return fetches;
}

static NextBlock widen_panels(const ContractTask *t, Block *block, Depths at, i64 *panel_stride) {
    const ProductIndex *depth = &t->args->depth;
    ConversionScratch *s = (ConversionScratch *)t->s;
    const i64 across = t->args->b_column_stride, stride = *panel_stride = at.depth * TILE_COLUMNS;
    i64 *depths = s->blocks.b_depths, next_depth;
    list_offsets(depth, B, at.k, at.depth, depths);
    list_offsets(depth, B, at.next_k, 1, &next_depth);
    const char *next = t->operands[B] + 2 * (t->start[B] + next_depth + at.next_column * across);
    block->b_stride = TILE_COLUMNS;
    if (!halves_args(t)->b.is_transposed) {
        widen_lines(t, B, (Destination){s->blocks.panels, TILE_COLUMNS, stride}, t->first_column, depths, at.depth, t->columns);
        return next_rows_of_b(next, 2 * (depths[at.depth > 1] - depths[0]), 16, 1);
    }
    for (i64 j = 0; j < t->columns; j += LANES) {
        i64 columns[LANES];
        UNROLL for (int i = 0; i < LANES; i++) columns[i] = (t->first_column + j + i) * across;
        widen_runs(t, B, s->columns, COPY_STRIDE, columns, least(LANES, t->columns - j), depth, at.k, depths, at.depth);
        place_columns(s->blocks.panels, stride, j, s->columns, at.depth);
    }
    return next_columns_of_b(next, 2 * across, 16, 1);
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

static NextBlock decode_panels(const ContractTask *t, Block *block, Depths at, i64 *panel_stride) {
    const StoredWeights *weights = &((const ContractCodesArgs *)t->args)->weights;
    NarrowScratch *s = (NarrowScratch *)t->s;
    T *panels = t->s->panels;
    const i64 by_column = weights->lines_are_columns, stride = *panel_stride = at.depth * TILE_COLUMNS;
    const Stretch stretch = stretch_of(weights, t->operands, t->item, by_column ? at.k : t->first_column, by_column ? at.depth : t->columns);
    start_decoder(&stretch, &s->decoder);
    block->b_stride = TILE_COLUMNS;
    for (i64 k = 0; !by_column && k < at.depth; k++, panels += TILE_COLUMNS) {
        decode_stretch(&stretch, &s->decoder, at.k + k, s->line);
        for (i64 p = 0, count = ceil_div(t->columns, TILE_COLUMNS); p < count; p++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) ((Vector *)(panels + p * stride))[v] = s->line[p * TILE_VECTORS + v];
    }
    for (i64 j = 0; by_column && j < t->columns; j += LANES) {
        for (i64 i = 0; i < least(LANES, t->columns - j); i++)
            decode_stretch(&stretch, &s->decoder, t->first_column + j + i, (Vector *)(s->copies.columns + i * COPY_STRIDE));
        place_columns(panels, stride, j, s->copies.columns, at.depth);
    }
    const i64 format = weights->decoding.format, bits = code_bits(format);
    const i64 line_bytes = weights->line_bytes * weights->decoding.bits / bits; /* Less, if lines share their bytes. */
    const char *next = stretch.codes + (by_column ? at.next_column : at.next_k) * line_bytes +
                       bytes_of(format, by_column ? at.next_k : at.next_column);
    return (by_column ? next_columns_of_b : next_rows_of_b)(next, line_bytes, bits, 1);
}

OUT_OF_LINE int contract_narrow(ContractTask *t, char *const *result) {
    if (halves_args(t)->a.format != PLAIN) t->pack_a = widen_band;
    t->shortcut = skip_zeros;
    return contract_depths(t, result);
}

KERNEL(contract_halves, ContractHalvesArgs) {
    ContractTask t = start_contracting(&args->product, operands, task, scratch);
    if (args->b.format != PLAIN) t.pack_b = widen_panels;
    if (args->c_format != PLAIN) {
        NarrowScratch *s = scratch;
        /* With one block along the depth, each band is done before the next starts. */
        const i64 kept_rows = args->product.depth_block < args->product.depth.size ? t.rows : args->product.band_rows;
        for (i64 i = 0, row = 0; i < t.rows; i++, row = row + 1 < kept_rows ? row + 1 : 0)
            s->sum_rows[i] = row * ceil_div(t.columns, LANES) * LANES;
        repeat_last_row(s->sum_rows, t.rows, TILE_ROWS);
        t.store_c = round_rows, t.sums = s->sums, t.sum_rows = s->sum_rows;
    }
    return contract_narrow(&t, operands + C);
}

KERNEL(contract_codes, ContractCodesArgs) {
    ContractTask t = start_contracting(&args->halves.product, operands, task, scratch);
    t.pack_b = decode_panels;
    return contract_narrow(&t, operands + args->weights.reads);
}
