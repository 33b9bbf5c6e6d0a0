/* 3 x 3 convolution of stride 1 by Winograd's F(2 x 2, 3 x 3): 16 products for a tile of 2 x 2
   outputs, where the direct way takes 36. The transforms only add and halve.

   A block of tiles is transformed into 16 planes, each plane is multiplied as a matrix, and the
   results are transformed back, all within a thread's scratch. Arrays are contiguous and
   channels-last, with at least LANES channels and filters.

   The transforms mix neighbouring values, which cancel again only to within rounding. That would
   turn an infinity into NaN, drown what lies beside a huge value, and let a pixel through a tap of
   zero. So such tiles, and all tiles under a panel of filters with such a tap, are summed directly. */
#pragma once
#include "microkernel.h"
#include "stored.h"

#define AT(pointer) (*(Vector *)(pointer))

#define OUTLIER_EXPONENT 13 /* From 8,192 on, which takes in the no-data value -9999. */

/* A lane is marked if it is negative. */
typedef int Marks __attribute__((vector_size(VECTOR_BYTES)));

INLINE int any_marked(Marks marks) {
    typedef int Quad __attribute__((vector_size(16)));
    union { Marks whole; Quad quads[VECTOR_BYTES / 16]; } parts = {marks};
    Quad quad = parts.quads[0];
    UNROLL for (int i = 1; i < VECTOR_BYTES / 16; i++) quad |= parts.quads[i];
    return (quad[0] | quad[1] | quad[2] | quad[3]) < 0;
}

/* The sum carries into the sign if the exponent is too large, as those of infinity and NaN are. */
INLINE Marks outliers(Vector x) {
    typedef unsigned Bits __attribute__((vector_size(VECTOR_BYTES)));
    return (Marks)(((Bits)x + ((129 - OUTLIER_EXPONENT) << 23)) ^ (Bits)x);
}

#define TINY_TAP 0x1p-13f   /* As a share of all together. */
#define HUGE_TAPS 0x1p64f   /* Smaller ones cannot overflow unless a pixel is an outlier. */

/* Marks the filters that have a tap of zero, a huge one, or more that are as good as zero than
   are `tolerated`. A few tiny taps are bound to turn up in any large kernel. */
INLINE Marks uneven_taps(const Vector *taps, const int count, const int tolerated) {
    Vector sizes[9], total = {0};
    Marks marks = {0}, tiny = {0};
    UNROLL for (int i = 0; i < count; i++) total += sizes[i] = (Vector)((Marks)taps[i] & 0x7fffffff);
    /* Sizes are in the order of their bits, and a difference of those is cheaper than a comparison. */
    const Marks least_size = (Marks)(total * TINY_TAP);
    UNROLL for (int i = 0; i < count; i++) marks |= (Marks)sizes[i] - 1, tiny += ((Marks)sizes[i] - least_size) >> 31;
    return marks | (tiny + tolerated) | ~(total < HUGE_TAPS);
}

/* Transformed weights, and their gradients, are laid out as (panel, plane, channel, filter). */
INLINE i64 weight_plane(const WinogradGeometry *s) { return s->weight_rows * s->panel_width; }
/* The same as a convolution finds them, and the first of the stored panels that make up its own. */
INLINE i64 stored_width(const WinogradGeometry *s) { return SPLITS_PANELS ? LANES : s->panel_width; }
INLINE i64 stored_plane(const WinogradGeometry *s) { return s->weight_rows * stored_width(s); }
INLINE i64 stored_panel(const WinogradGeometry *s, i64 panel) { return SPLITS_PANELS ? panel * s->panel_width / LANES : panel; }
/* The odd vector keeps the 16 planes from all falling into one set of the cache. */
INLINE i64 tile_plane(const WinogradGeometry *s, i64 width) { return (s->per_block + TILE_ROWS) * width | LANES; }

typedef struct { i64 image, row, column; } Corner;

INLINE Corner corner_of(const WinogradGeometry *s, i64 tile) {
    const i64 line = tile / s->across;
    return (Corner){line / s->down, line % s->down * 2, tile % s->across * 2};
}

INLINE void next_corner(const WinogradGeometry *s, Corner *at) {
    if ((at->column += 2) == 2 * s->across) at->column = 0, at->row += 2;
    if (at->row == 2 * s->down) at->row = 0, at->image++;
}

/* The side x side pixels from a corner on. Those outside the image are `outside`. */
INLINE void find_pixels(Stored **pixels, int side, Stored *base, ImageShape in, Corner at, Stored *outside) {
    const i64 line = in.width * in.channels;
    Stored *first = base + (at.image * in.height + at.row) * line + at.column * in.channels;
    UNROLL for (int i = 0; i < side; i++)
        UNROLL for (int j = 0; j < side; j++) pixels[i * side + j] = first + i * line + j * in.channels;
    UNROLL for (int i = 0; i < side; i++) {
        if (__builtin_expect((__UINT64_TYPE__)(at.row + i) >= in.height, 0))
            UNROLL for (int j = 0; j < side; j++) pixels[i * side + j] = outside;
        if (__builtin_expect((__UINT64_TYPE__)(at.column + i) >= in.width, 0))
            UNROLL for (int j = 0; j < side; j++) pixels[j * side + i] = outside;
    }
}

/* Fetches what the next row of tiles will need in this pixel's place. */
INLINE void prefetch_below(const Stored *pixel, ImageShape in) {
    __builtin_prefetch(pixel + 2 * in.width * in.channels, 0, 2);
}

static const Stored zero_pixel[MAX_CHANNELS];

/* A stretch of a block that lies in one row: `run` tiles from the corner `at` on, after `done` others. */
typedef struct { Corner at; i64 done, run; } TileRun;

#define EACH_RUN(first, count)                                                              \
    for (TileRun r = {corner_of(s, first)};                                                 \
         r.run = least((count) - r.done, s->across - r.at.column / 2), r.done < (count);    \
         r.done += r.run, r.at.column = 2 * s->across - 2, next_corner(s, &r.at))

/* A bit for each tile that holds an outlier. */
OUT_OF_LINE i64 find_outliers(const WinogradGeometry *s, Stored *x, i64 first, i64 count) {
    i64 spoiled = 0, tile = 0;
    for (Corner at = corner_of(s, first); tile < count; tile++, next_corner(s, &at)) {
        Marks marks = {0};
        for (int i = 0; i < 16; i++) {
            Stored *pixel;
            find_pixels(&pixel, 1, x, s->x, (Corner){at.image, at.row - s->top + i / 4, at.column - s->left + i % 4}, (Stored *)zero_pixel);
            EACH_VECTOR(c, s->x.channels) marks |= outliers(load_stored(pixel + c));
        }
        spoiled |= (i64)any_marked(marks) << tile;
    }
    return spoiled;
}

/* The four rows of pixels under a row of tiles. One outside the image has a mask of 0, and is `zero_pixel`. */
typedef struct { const Stored *starts[4]; i64 masks[4], length, below; } Lines;

/* Transforms the column at an offset into the lines, from top to bottom. */
INLINE Marks transform_column(Vector to[4], const Lines *lines, i64 offset) {
    Vector d[4] = {0};
    if (__builtin_expect((__UINT64_TYPE__)offset < lines->length, 1)) {
        UNROLL for (int i = 0; i < 4; i++) d[i] = load_stored(lines->starts[i] + (offset & lines->masks[i]));
        UNROLL for (int i = 2; i < 4; i++) __builtin_prefetch(lines->starts[i] + lines->below + offset, 0, 2);
    }
    to[0] = d[0] - d[2], to[1] = d[1] + d[2], to[2] = d[2] - d[1], to[3] = d[1] - d[3];
    return outliers(d[0]) | outliers(d[1]) | outliers(d[2]) | outliers(d[3]);
}

/* Neighbouring tiles share two columns. Returns a bit for each tile that holds an outlier. */
OUT_OF_LINE i64 transform_inputs(const WinogradGeometry *s, Stored *x, i64 first, i64 count, T *planes) {
    const i64 channels = s->x.channels, plane = tile_plane(s, channels), length = s->x.width * channels;
    Marks marks = {0};
    EACH_RUN(first, count) {
        Lines lines = {.length = length, .below = 2 * length};
        UNROLL for (int i = 0; i < 4; i++) {
            const i64 row = r.at.row - s->top + i, is_inside = (__UINT64_TYPE__)row < s->x.height;
            lines.starts[i] = is_inside ? x + (r.at.image * s->x.height + row) * length : zero_pixel;
            lines.masks[i] = -is_inside;
        }
        EACH_VECTOR(c, channels) {
            Vector d[3][4]; /* A fourth column would not fit 16 registers. */
            i64 offset = (r.at.column - s->left) * channels + c;
            UNROLL for (int j = 0; j < 2; j++, offset += channels) marks |= transform_column(d[j], &lines, offset);
            for (T *tile = planes + r.done * channels + c, *end = tile + r.run * channels; tile < end; tile += channels) {
                T *to = tile;
                marks |= transform_column(d[2], &lines, offset), offset += channels;
                UNROLL for (int i = 0; i < 4; i++, to += 4 * plane) {
                    __asm__("" : "+r"(to)); /* Else GCC keeps a pointer for each plane, on the stack. */
                    AT(to) = d[0][i] - d[2][i], AT(to + plane) = d[1][i] + d[2][i], AT(to + 2 * plane) = d[2][i] - d[1][i];
                    d[0][i] = d[2][i];
                }
                marks |= transform_column(d[2], &lines, offset), offset += channels;
                UNROLL for (int i = 0; i < 4; i++) AT(tile + (4 * i + 3) * plane) = d[1][i] - d[2][i], d[1][i] = d[2][i];
            }
        }
    }
    return any_marked(marks) ? find_outliers(s, x, first, count) : 0;
}

/* The filter at which a vector of a panel starts. */
INLINE i64 filter_at(const WinogradGeometry *s, i64 panel, int vector) {
    return least(panel * s->panel_width + vector * LANES, s->y.channels - LANES);
}

INLINE int vectors_in(const WinogradGeometry *s, i64 panel) {
    return least(s->y.channels - panel * s->panel_width + LANES - 1, s->panel_width) / LANES;
}

/* `flags` are the transform's, one for each stored panel. */
INLINE int is_uneven(const WinogradGeometry *s, const char *flags, i64 panel) {
    int any = 0;
    for (int v = 0; v < (SPLITS_PANELS ? vectors_in(s, panel) : 1); v++) any |= ((const int *)flags)[stored_panel(s, panel) + v];
    return any;
}

/* c[row][width] = or += the sum over depth of a[row, depth] * b[depth][width]. */
typedef struct {
    const T *a, *b;
    T *c;
    i64 row_stride, depth_stride, depth, width;
    int accumulate;
    Lookahead ahead; /* If any. The step is that of each row. */
    i64 stored_stride; /* If b is transformed weights: from one stored panel to the next. */
    T *opposite; /* If any: the product is also taken from this, which is laid out like c. */
} PlaneProduct;

INLINE int is_split(const PlaneProduct *p) { return SPLITS_PANELS && p->stored_stride; }
INLINE i64 width_of_b(const PlaneProduct *p) { return is_split(p) ? LANES : p->width; }

/* So many rows fetch the next plane of weights between them. */
INLINE Lookahead spread_over(i64 rows, const T *weights, i64 width) {
    return (Lookahead){(const char *)weights, (width * sizeof(T) - 1) / rows + 1};
}

INLINE int multiply_plane_rows(const PlaneProduct *p, Offsets a_rows, i64 first, const int rows, const int vectors) {
    TileSums sums;
    const Lookahead ahead = {(p->ahead.at ?: (const char *)p->b) + first * p->ahead.step * p->depth, rows * p->ahead.step};
    multiply_tile(sums, rows, vectors, p->depth, p->a + first * a_rows.stride, a_rows.is_listed ? listed(a_rows.list + first) : a_rows,
                  strided(p->depth_stride), p->b, width_of_b(p), is_split(p) ? p->stored_stride : LANES,
                  SPLITS_PANELS && vectors > 1 ? vectors : vectors / 2, ahead, 0);
    T *opposite = p->opposite;
    const i64 width = p->width;
    if (opposite)
        UNROLL for (int i = 0; i < rows; i++)
            UNROLL for (int v = 0; v < vectors; v++) AT(opposite + (first + i) * width + v * LANES) -= sums[i][v];
    store_tile(sums, rows, vectors, rows, 0, p->c + first * width, strided(width), p->accumulate);
    return rows;
}

/* Takes 4, 5 or 6 of the rows that are left, so that the last tile seldom has any to spare. */
INLINE int multiply_some_rows(const PlaneProduct *p, Offsets a_rows, i64 first, i64 left, const int vectors) {
    if (left <= 4 || left == 7 || left == 8) return multiply_plane_rows(p, a_rows, first, 4, vectors);
    if (left == 5 || left == 9 || left == 10 || left == 13) return multiply_plane_rows(p, a_rows, first, 5, vectors);
    return multiply_plane_rows(p, a_rows, first, TILE_ROWS, vectors);
}

/* Rows are rounded up to a tile of the microkernel, and vectors to a power of two. Both have room,
   except in split panels. */
INLINE void multiply_rows_at(const PlaneProduct *p, Offsets a_rows, i64 rows, int vectors) {
    for (i64 i = 0; i < rows;) {
        /* With one vector, each product loads an element of a. From a constant offset, AVX-512
           does both in one instruction. */
        const int is_tall = LANES == MAX_TILE_ROWS && vectors == 1 && rows - i >= MAX_TILE_ROWS;
        if (is_tall && a_rows.stride == 1) i += multiply_plane_rows(p, strided(1), i, MAX_TILE_ROWS, 1);
        else if (is_tall && a_rows.stride == LANES) i += multiply_plane_rows(p, strided(LANES), i, MAX_TILE_ROWS, 1);
        else if (vectors == 1 && rows - i > TILE_ROWS) i += multiply_plane_rows(p, a_rows, i, 2 * TILE_ROWS, 1);
        else if (vectors == 1) i += multiply_plane_rows(p, a_rows, i, TILE_ROWS, 1);
        else if (vectors == 2 || TILE_VECTORS == 2) i += multiply_some_rows(p, a_rows, i, rows - i, 2);
        else if (vectors == 3 && SPLITS_PANELS) i += multiply_some_rows(p, a_rows, i, rows - i, TILE_VECTORS - 1);
        else i += multiply_some_rows(p, a_rows, i, rows - i, TILE_VECTORS);
    }
}

OUT_OF_LINE void multiply_plane(const PlaneProduct *p, i64 rows, int vectors) {
    multiply_rows_at(p, strided(p->row_stride), rows, vectors);
}

/* The pairs of an input and an output pixel that a tap joins, in the `chosen` tiles of a block.
   The inputs are copied into a matrix. Padding is skipped. */
typedef struct {
    i64 count;
    const Stored *outputs[4 * MAX_BLOCK_TILES];
    i64 places[4 * MAX_BLOCK_TILES]; /* Of those outputs in the block, which has four for each tile. */
} Pairs;

INLINE Corner pixel_in(Corner tile, int i) { return (Corner){tile.image, tile.row + i / 2, tile.column + i % 2}; }

INLINE Stored *pixel_or_none(Stored *base, ImageShape in, Corner at) {
    Stored *pixel;
    find_pixels(&pixel, 1, base, in, at, 0);
    return pixel;
}

OUT_OF_LINE void find_pairs(const WinogradGeometry *s, Stored *x, Stored *y, i64 first, i64 chosen, int tap, T *inputs, Pairs *pairs) {
    Corner at = corner_of(s, first);
    pairs->count = 0;
    for (i64 tile = 0; chosen >> tile; tile++, next_corner(s, &at))
        for (int i = 0; i < 4 * (chosen >> tile & 1); i++) {
            const Corner to = pixel_in(at, i), from = {to.image, to.row + tap / 3 - s->top, to.column + tap % 3 - s->left};
            const Stored *input = pixel_or_none(x, s->x, from), *output = pixel_or_none(y, s->y, to);
            if (!input || !output) continue;
            EACH_VECTOR(c, s->x.channels) AT(inputs + c) = load_stored(input + c);
            pairs->outputs[pairs->count] = output, pairs->places[pairs->count++] = 4 * tile + i, inputs += s->x.channels;
        }
}

OUT_OF_LINE void copy_panel_row(const WinogradGeometry *s, i64 panel, T *to, const Stored *filters) {
    for (int v = 0; v < s->panel_width / LANES; v++) AT(to + v * LANES) = load_stored(filters + filter_at(s, panel, v));
}

INLINE i64 all_tiles(i64 count) { return ((i64)1 << count) - 1; }
