/* The exact product of two matrices of int8. Each T holds the two or four depths that one of the
   instructions of dots.h takes, and the rest is as in any other product. */
#include "dots.h"

#ifdef QUAD_BIAS
#define WORD_DEPTHS 4
#define MULTIPLY_ADD(sums, a, b) dot_quads(sums, (a) + (Dots){0}, b)
#define A_BIAS QUAD_BIAS
#else
#define WORD_DEPTHS 2
#define MULTIPLY_ADD(sums, a, b) dot_pairs(sums, (a) + (Dots){0}, b)
#define A_BIAS 0
#endif
/* A row ahead of each panel cancels what the bias adds. */
#define FIRST_SUMS(panel) (A_BIAS ? *(const Vector *)((panel) - TILE_COLUMNS) : (Vector){0})
#include "conversion.h"

#define FIELD_BITS (32 / WORD_DEPTHS)
#define VECTOR_DEPTHS (LANES * WORD_DEPTHS)
#define ROWS_AHEAD 12 /* Of b. The tiles of a few rows are done before they have fetched the next block. */
#define BIASES ((T)(A_BIAS * 0x01010101u))
_Static_assert(sizeof(ConversionScratch) <= SCRATCH_BYTES, "a block must fit a thread's scratch");

/* A vector's worth of depths that lie side by side. */
INLINE Vector load_depths(const char *p) {
    typedef T Unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(1)));
    return WORD_DEPTHS == 4 ? (Vector)*(const Unaligned *)p : (Vector)load_bytes_as_pairs(p);
}

INLINE void copy_depths(T *to, const char *from, i64 depth, const char *end, T bias) {
    Spare spare;
    for (const char *stop = from + depth; from < stop; from += VECTOR_DEPTHS, to += LANES)
        *(Vector *)to = load_depths(readable(from, VECTOR_DEPTHS, end, &spare)) ^ bias;
}

/* What lies past the depth in a last T is multiplied by zeros of b. */
static Fetches pack_band_of_bytes(const ContractTask *t, Block *band, i64 top, i64 k) {
    ConversionScratch *s = (ConversionScratch *)t->s;
    const char *a = t->operands[A] + t->start[A], *end = t->operands[A] + ((const ContractBytesArgs *)t->args)->a_end;
    Fetches fetches = next_rows(band, a, 1);
    fetches.first.step *= WORD_DEPTHS;
    for (i64 i = 0; i < band->rows; i++)
        copy_depths(s->band + i * COPY_STRIDE, a + band->a_rows[i] + k, band->depth, end, BIASES);
    band->depth = ceil_div(band->depth, WORD_DEPTHS);
    use_copy(band, s, COPY_STRIDE, 1);
    return fetches;
}

/* One depth of each panel, from so many rows of b. */
INLINE void interleave_rows(T *to, i64 panel_stride, const char *b, i64 stride, i64 columns, const char *end, const int rows) {
    Spare spare;
    for (i64 j = 0; j < columns; j += LANES) {
        Vector words = {0};
        UNROLL for (int i = 0; i < rows; i++) {
            if (j % CACHE_LINE == 0) __builtin_prefetch(b + (i + ROWS_AHEAD) * stride + j);
            const Vector codes = load_signed_bytes(readable(b + i * stride + j, LANES, end, &spare));
            words |= (i + 1 < WORD_DEPTHS ? codes & ((1 << FIELD_BITS) - 1) : codes) << i * FIELD_BITS;
        }
        *(Vector *)(to + (__UINT64_TYPE__)j / TILE_COLUMNS * panel_stride + (j & (TILE_COLUMNS - 1))) = words;
    }
}

INLINE void cancel_bias(T *panel, i64 words) {
    Vector sums[TILE_VECTORS] = {0};
    for (i64 k = 0; k < words; k++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            sums[v] = MULTIPLY_ADD(sums[v], BIASES, ((const Vector *)panel)[k * TILE_VECTORS + v]);
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) ((Vector *)(panel - TILE_COLUMNS))[v] = -sums[v];
}

static NextBlock pack_panels_of_bytes(const ContractTask *t, Block *block, Depths at, i64 *panel_stride) {
    ConversionScratch *s = (ConversionScratch *)t->s;
    const i64 across = t->args->b_column_stride, down = ITEMS(t->args->depth.axes)->b_stride;
    const i64 words = ceil_div(at.depth, WORD_DEPTHS), stride = *panel_stride = (words + !!A_BIAS) * TILE_COLUMNS;
    const char *b = t->operands[B] + t->start[B], *from = b + at.k * down + t->first_column * across;
    const char *end = t->operands[B] + ((const ContractBytesArgs *)t->args)->b_end;
    T *panels = s->blocks.panels + !!A_BIAS * TILE_COLUMNS, *to = panels;
    block->panel = panels, block->b_stride = TILE_COLUMNS;
    if (across == 1) {
        i64 left = at.depth;
        for (; left >= WORD_DEPTHS; left -= WORD_DEPTHS, from += WORD_DEPTHS * down, to += TILE_COLUMNS)
            interleave_rows(to, stride, from, down, t->columns, end, WORD_DEPTHS);
        UNROLL for (int rows = 1; rows < WORD_DEPTHS; rows++)
            if (left == rows) interleave_rows(to, stride, from, down, t->columns, end, rows);
    } else {
        for (i64 j = 0; j < t->columns; j += LANES) {
            for (i64 i = 0; i < least(LANES, t->columns - j); i++, from += across)
                copy_depths(s->columns + i * COPY_STRIDE, from, at.depth, at.depth % WORD_DEPTHS ? from + at.depth : end, 0);
            place_columns(panels, stride, j, s->columns, words);
        }
    }
    for (i64 j = 0; A_BIAS && j < t->columns; j += TILE_COLUMNS, panels += stride) cancel_bias(panels, words);
    const char *corner = b + at.next_k * down + at.next_column * across;
    return across == 1 ? next_rows_of_b(corner, down, 8, WORD_DEPTHS) : next_columns_of_b(corner, across, 8, WORD_DEPTHS);
}

KERNEL(contract_bytes, ContractBytesArgs) {
    ContractTask t = start_contracting(&args->product, operands, 1, task, scratch);
    t.pack_a = pack_band_of_bytes, t.pack_b = pack_panels_of_bytes;
    return contract_depths(&t, operands + C);
}
