/* A block of a product whose a is largely zeros, as after a ReLU. Only the other terms are added,
   in the same order, so the sums equal those of the tiles, and a sample of a can choose between them.
   A sum that underflows to zero may differ in its sign.

   Each row has its zeros in other places, so rows cannot share a load of b. One row at a time takes
   a wide strip of columns, over a stretch of the depth so short that b stays in the L1 cache. */
#pragma once
#include "contraction.h"
#include "nonzeros.h"

#define MIN_SPARSE_ROWS 24 /* Fewer do not repay the copy of b. */
#define MIN_SPARSE_DEPTH 32
#define SPARSE_BAND_ROWS 128
#define ROWS_AHEAD 3
#define SAMPLES 128
/* In percent, from where skipping pays. The narrowest vectors have not been timed, so they ask for more. */
#define ZEROS_TO_SKIP (VECTOR_BYTES == 32 ? 30 : VECTOR_BYTES == 64 ? 35 : 55)

typedef struct {
    ContractScratch blocks;
    Vector b[MAX_STRETCH * MAX_TILE_VECTORS] __attribute__((aligned(CACHE_LINE)));
    Vector sums[SPARSE_BAND_ROWS * MAX_TILE_VECTORS];
    Bits nonzeros[(SPARSE_BAND_ROWS + 1) * MAX_DEPTH_BLOCK / LANES]; /* A bit for each depth of a stretch. */
    T a[SPARSE_BAND_ROWS * (MAX_DEPTH_BLOCK + LINE_ELEMENTS)];
    i64 a_rows[SPARSE_BAND_ROWS + ROWS_AHEAD], a_depths[MAX_DEPTH_BLOCK];
} SparseScratch;
_Static_assert(!T_IS_FLOAT || sizeof(SparseScratch) <= SCRATCH_BYTES, "a band must fit a thread's scratch");

/* The file that includes this one reads a, which it may have in a `format` other than T's own, 0. */
typedef struct { const char *first; i64 format; } StoredA;
INLINE StoredA stored_a(const ContractTask *t);
INLINE Vector vector_of_a(StoredA a, i64 offset);
INLINE T element_of_a(StoredA a, i64 offset);

INLINE Bits find_nonzeros(const T *a, i64 length) {
    Bits bits = 0;
    if (length < MAX_STRETCH) EACH_VECTOR(k, length) bits |= nonzero_lanes(*(const Vector *)(a + k)) << k;
    else UNROLL for (int k = 0; k < MAX_STRETCH; k += LANES) bits |= nonzero_lanes(*(const Vector *)(a + k)) << k;
    return bits;
}

INLINE void add_terms(Vector *sums, const T *a, const Vector *b, Bits nonzeros, const int vectors) {
    __asm__("" : "+r"(a)); /* Keeps GCC from adding its parts at every term. */
    for (; nonzeros; nonzeros &= nonzeros - 1) {
        const Bits k = lowest_bit(nonzeros);
        const Vector *row = b + k * vectors;
        __asm__("" : "+r"(row)); /* An indexed address costs Intel's CPUs a second operation. */
        UNROLL for (int v = 0; v < vectors; v++) sums[v] += a[k] * row[v];
    }
}

/* Some depths of a strip. A band's first strip finds the `nonzeros` of each row, for the others too. */
typedef struct { i64 first, length; Bits *nonzeros; int finds_them; } DepthRange;

/* Returns 0 if any element is infinite or NaN, since zero times that is not zero. */
INLINE int copy_stretch(Vector *to, const Block *strip, i64 panel_stride, DepthRange at, const int vectors) {
    const i64 stride = strip->b_stride ? strip->b_stride : TILE_COLUMNS, across = vector_stride(strip);
    const T *b = strip->panel + at.first * stride;
    Vector zeros[ROW_VECTORS] = {0};
    for (i64 k = 0; k < at.length; k++, b += stride)
        UNROLL for (int v = 0; v < vectors; v++) {
            const Vector x = *(const Vector *)IN_PANELS(b, v);
            *to++ = x, zeros[v % ROW_VECTORS] += x * 0;
        }
    UNROLL for (int v = 1; v < ROW_VECTORS; v++) zeros[0] += zeros[v];
    return !nonzero_lanes(zeros[0]);
}

/* What the tiles of so many panels would fetch at depth `k`. */
INLINE void fetch_for_panels(const NextBlock *next, i64 k, const int panels) {
    const char *at = next->first.first.at + k * next->first.first.step;
    for (i64 row = 0; row < next->rows; row += TILE_ROWS, at += next->first.shift)
        UNROLL for (int p = 0; p < panels; p++) __builtin_prefetch(at + p * next->panel_shift, 0, 2);
}

INLINE int multiply_stretch(const Block *strip, i64 panel_stride, const NextBlock *next, DepthRange at, SparseScratch *s,
                            const ContractTask *storing, const int vectors) {
    if (!copy_stretch(s->b, strip, panel_stride, at, vectors)) return 0;
    const T *a = strip->a + strip->a_depths[at.first];
    const i64 rows = strip->rows, *a_rows = strip->a_rows, fetched = next->rows ? at.length : 0;
    const int is_last = at.first + at.length == strip->depth;
    Vector *kept = s->sums;
    if (at.finds_them) at.nonzeros[0] = find_nonzeros(a + a_rows[0], at.length);
    for (i64 i = 0; i < rows; i++, kept += vectors) {
        if (at.finds_them) { /* A row ahead, so that the mispredicted end of this one costs less. */
            at.nonzeros[i + 1] = find_nonzeros(a + a_rows[i + 1], at.length);
            UNROLL for (int k = 0; k < MAX_STRETCH; k += LINE_ELEMENTS) __builtin_prefetch(a + a_rows[i + ROWS_AHEAD] + k, 0, 2);
        }
        for (i64 k = i; k < fetched; k += rows) fetch_for_panels(next, at.first + k, vectors / TILE_VECTORS);
        TileSums sums;
        if (at.first) UNROLL for (int v = 0; v < vectors; v++) sums[0][v] = kept[v];
        else UNROLL for (int v = 0; v < vectors; v++) sums[0][v] = (Vector){0};
        add_terms(sums[0], a + a_rows[i], s->b, at.nonzeros[i], vectors);
        if (is_last) finish_sums(strip, i, sums, 1, vectors, 0);
        else UNROLL for (int v = 0; v < vectors; v++) kept[v] = sums[0][v];
        if (is_last && storing) storing->store_c(storing, strip, i, 1);
    }
    return 1;
}

/* Returns 0, with nothing stored, if b allows no skipping. `storing` is the task, if it takes the sums now. */
OUT_OF_LINE int multiply_strip(const Block *strip, i64 panel_stride, const NextBlock *next, int is_first, i64 stretch_depth,
                               SparseScratch *s, const ContractTask *storing) {
    DepthRange at = {0, 0, s->nonzeros, is_first};
    for (i64 run = 0; at.first < strip->depth; at.first += at.length, run -= at.length, at.nonzeros += strip->rows + 1) {
        if (!run) run = run_length(strip->a_depths + at.first, strip->depth - at.first);
        at.length = ceil_div(run, ceil_div(run, stretch_depth));
#define IF_WIDTH(vectors) \
    vectors % TILE_VECTORS == 0 && strip->columns == vectors * LANES ? multiply_stretch(strip, panel_stride, next, at, s, storing, vectors) :
        if (!(IF_WIDTH(8) IF_WIDTH(10) IF_WIDTH(12) 0)) return 0;
    }
    return 1;
}

/* The last strip takes in the panels that are too few for another. */
INLINE i64 strip_columns(i64 left) {
    if (left < ROW_COLUMNS) return 0;
    return left < 2 * ROW_COLUMNS ? least(left - left % TILE_COLUMNS, MAX_TILE_VECTORS * LANES) : ROW_COLUMNS;
}

/* These two copy a band, so that each row's depths lie side by side as T. */
INLINE void turn_band(T *copy, i64 stride, StoredA a, const Block *band) {
    const i64 *depths = band->a_depths;
    EACH_VECTOR(k, band->depth)
        for (i64 top = 0, run; top < band->rows; top += run) {
            run = run_length(band->a_rows + top, band->rows - top);
            const i64 from = band->a_rows[top];
            T *to = copy + top * stride + k;
            if (run < LANES)
                for (i64 i = 0; i < run; i++)
                    for (int l = 0; l < LANES; l++) to[i * stride + l] = element_of_a(a, from + i + depths[k + l]);
            else EACH_VECTOR(i, run) {
                Vector x[LANES];
                UNROLL for (int l = 0; l < LANES; l++) x[l] = vector_of_a(a, from + i + depths[k + l]);
                transpose_square(x);
                UNROLL for (int l = 0; l < LANES; l++) *(Vector *)(to + (i + l) * stride) = x[l];
            }
        }
}

INLINE void widen_rows(T *copy, i64 stride, StoredA a, const Block *band) {
    for (i64 first = 0, run; first < band->depth; first += run) {
        run = run_length(band->a_depths + first, band->depth - first);
        for (i64 i = 0; i < band->rows; i++) {
            const i64 from = band->a_rows[i] + band->a_depths[first];
            EACH_VECTOR(k, run) *(Vector *)(copy + i * stride + first + k) = vector_of_a(a, from + k);
        }
    }
}

OUT_OF_LINE void point_at_copy(const ContractTask *t, Block *band, int is_transposed, SparseScratch *s) {
    const i64 stride = (ceil_div(band->depth, LINE_ELEMENTS) | 1) * LINE_ELEMENTS;
    const StoredA a = stored_a(t);
    if (is_transposed) turn_band(s->a, stride, a, band);
    else widen_rows(s->a, stride, a, band);
    count_up(s->a_rows, band->rows, 0, stride), repeat_last_row(s->a_rows, band->rows, ROWS_AHEAD);
    count_up(s->a_depths, band->depth, 0, 1);
    band->a = s->a, band->a_rows = s->a_rows, band->a_depths = s->a_depths;
}

/* Whether the offsets come in runs that fill a vector, and are long enough on average. */
INLINE int has_long_runs(const i64 *offsets, i64 count) {
    i64 runs = 0;
    for (i64 at = 0, length; at < count; at += length, runs++)
        if ((length = run_length(offsets + at, count - at)) < LANES) return 0;
    return runs * MIN_SPARSE_DEPTH <= count;
}

/* Of so many elements in the first `rows`, which the golden ratio spreads over the depth. */
INLINE i64 sample_zeros(StoredA a, const Block *block, i64 rows, const i64 samples) {
    i64 zeros = 0;
    for (i64 n = 0; n < samples; n++)
        zeros += element_of_a(a, block->a_rows[n * rows / samples] + block->a_depths[(n * 40503 & 0xffff) * block->depth >> 16]) == 0;
    return zeros;
}

OUT_OF_LINE i64 skip_zeros(const ContractTask *t, const Block *block, i64 panel_stride, NextBlock next, BlockEnding ending) {
    if (block->rows < MIN_SPARSE_ROWS || block->depth < MIN_SPARSE_DEPTH || !strip_columns(block->columns)) return 0;
    /* A dense block costs only a glance at what the first tile reads anyway. */
    const StoredA a = stored_a(t);
    if (sample_zeros(a, block, 4, 16) < 2 || sample_zeros(a, block, block->rows, SAMPLES) < SAMPLES * ZEROS_TO_SKIP / 100) return 0;
    const int is_transposed = !has_long_runs(block->a_depths, block->depth);
    if (is_transposed && run_length(block->a_rows, block->rows) < LANES) return 0;

    SparseScratch *s = (SparseScratch *)t->s;
    const ContractTask *storing = ending.is_last && t->store_c ? t : 0;
    const i64 band_rows = ceil_div(block->rows, ceil_div(block->rows, SPARSE_BAND_ROWS));
    i64 done = 0;
    for (i64 i = 0; i < block->rows; i += band_rows, next.rows = 0) {
        Block strip = *block;
        strip.rows = least(band_rows, block->rows - i), strip.a_rows += i, strip.c_rows += i, strip.column = ending.column;
        if (is_transposed || a.format) point_at_copy(t, &strip, is_transposed, s);
        for (done = 0; (strip.columns = strip_columns(block->columns - done)); done += strip.columns) {
            if (!multiply_strip(&strip, panel_stride, &next, !done, t->args->stretch_depth, s, storing)) break; /* As every band will, here. */
            if (ending.epilogue && !block->stages.are_used) run_epilogue(ending.epilogue, ending.row + i, strip.column, strip.rows, strip.columns);
            skip_columns(&strip, strip.columns, panel_stride), skip_fetches(&next, strip.columns);
        }
    }
    return done;
}
