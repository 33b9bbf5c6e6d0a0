/* What Winograd's two forms along one axis share. A tile is a few consecutive outputs. Each form
   sums a plane for each of them, in which a tile is a row. */
#pragma once
#include "halves.h"
#include "winograd.h"

#define WEIGHT_ROWS_AHEAD 128 /* Where they are being fetched. */

typedef i64 RowStarts[MAX_BLOCK_TILES + 2 * TILE_ROWS]; /* Rows that overhang start at 0. */

/* Consecutive tiles, which may lie in several sequences. */
typedef struct {
    const WinogradSequenceArgs *args;
    i64 tiles;
    T *pixels, *mixed; /* A copy of those under the tiles, and right after it what a form makes of them. */
    RowStarts starts, mixed_starts;
    i64 outputs[MAX_BLOCK_TILES + 1]; /* The first of each tile, and the end of the last. */
} TileBlock;

/* A panel's weights are the taps as they are, and then what a form makes of them. */
typedef struct { const T *weights; int vectors; } TapPanel;

/* Copies the pixels under a block, with zeros for the padding. Returns whether any is an outlier. */
OUT_OF_LINE int copy_block(TileBlock *block, const char *x, i64 first_tile) {
    const WinogradSequenceArgs *args = block->args;
    const WinogradGeometry *s = &args->geometry;
    const i64 n = args->tile, format = args->format, channels = s->x.channels, span = n + args->taps - 1;
    Marks marks = {0};
    T *to = block->pixels;
    for (i64 t = 0, sequence = first_tile / s->across, output = first_tile % s->across * n; t < block->tiles; t++, output += n) {
        if (output >= s->y.width) sequence++, output = 0;
        const i64 copied = t && output ? span - n : 0, start = output - s->left;
        block->starts[t] = to - block->pixels - copied * channels;
        block->outputs[t] = sequence * s->y.width + output;
        block->outputs[t + 1] = sequence * s->y.width + least(output + n, s->y.width);
        for (i64 i = start + copied; i < start + span; i++, to += channels) {
            const i64 pixel = (sequence * s->x.width + i) * channels;
            if ((__UINT64_TYPE__)i < s->x.width) EACH_VECTOR(c, channels) marks |= outliers(AT(to + c) = load_floats(x, pixel + c, format));
            else EACH_VECTOR(c, channels) AT(to + c) = (Vector){0};
        }
    }
    block->mixed = to;
    return any_marked(marks);
}

/* So many matrices of inputs, from the one at `input` on, times as many of weights. */
typedef struct { int is_mixed; i64 input, weight, matrices; } Factors;

/* Stores or adds their product in `sums`, and takes it from `opposite` if that is given. Short sums
   round less, which makes up for the transforms. */
OUT_OF_LINE void multiply_factors(const TileBlock *block, TapPanel panel, Factors f, T *sums, int accumulate, T *opposite) {
    const WinogradGeometry *s = &block->args->geometry;
    const i64 channels = s->x.channels, width = stored_width(s);
    PlaneProduct p = {(f.is_mixed ? block->mixed : block->pixels) + f.input * channels, panel.weights + f.weight * channels * width, sums,
                      0, 1, 0, s->panel_width, accumulate, {0}, stored_plane(s), opposite};
    const i64 is_in_twos = block->args->tile == 2, stretch = is_in_twos ? 128 : 64;
    for (i64 left = f.matrices * channels; left; p.a += p.depth, p.b += p.depth * width, p.accumulate = 1) {
        p.depth = left < stretch * 3 / 2 ? left : stretch, left -= p.depth;
        const T *ahead = p.b + WEIGHT_ROWS_AHEAD * width;
        /* F(2, 3) has no use for the next panel's own taps. */
        if (is_in_twos && ahead >= panel.weights + stored_plane(s)) ahead += block->args->taps * channels * width;
        p.ahead = spread_over(block->tiles, ahead, width);
        multiply_rows_at(&p, listed(f.is_mixed ? block->mixed_starts : block->starts), block->tiles, panel.vectors);
    }
}

INLINE T *sums_of(const TileBlock *block, T *sums, i64 plane) {
    return sums + plane * tile_plane(&block->args->geometry, block->args->geometry.panel_width);
}

/* Sums the taps from `first` on as they are. Any earlier ones are already in the sums. */
INLINE void multiply_directly(const TileBlock *block, TapPanel panel, i64 first, T *sums) {
    for (i64 i = 0; i < block->args->tile; i++)
        multiply_factors(block, panel, (Factors){0, first + i, first, block->args->taps - first}, sums_of(block, sums, i), first > 0, 0);
}
