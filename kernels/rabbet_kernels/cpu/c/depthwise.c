/* Depthwise convolution under any window, a run of pixels with the same taps at a time. */
#include "depthwise.h"

#define DEPTHWISE_SUMS 6 /* Vectors of them that are under way at once. */
#define LINE_VECTORS (VECTOR_BYTES < 64 ? 2 : 1) /* A long window evicts a cache line before it could come back for the rest. */
#define MAX_PIXELS (16 * DEPTHWISE_SUMS)
_Static_assert((2 * MAX_TAPS + MAX_PIXELS) * sizeof(Place) <= SCRATCH_BYTES, "the taps must fit a thread's scratch");

/* c[row] = or += the sum over depth of a[row, depth] * b[depth], for every channel. */
typedef struct {
    const T *a, *b;
    T *c;
    const Place *rows, *depths;
    i64 row_count, depth_count, channels, accumulate;
} ChannelSums;

/* Some vectors of channels in some rows. They have only `tail` lanes, unless that is 0. */
INLINE void sum_channel_tile(ChannelSums p, const int rows, const int vectors, i64 channel, i64 tail) {
    Vector sums[DEPTHWISE_SUMS][DEPTHWISE_SUMS];
    const T *a[DEPTHWISE_SUMS], *b = p.b + channel;
    UNROLL for (int i = 0; i < rows; i++) {
        a[i] = p.a + p.rows[i].source + channel;
        __asm__("" : "+r"(a[i])); /* Keeps GCC from redoing that sum at every depth. */
        UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = (Vector){0};
    }
    for (const Place *k = p.depths, *end = k + p.depth_count; k < end; k++)
        UNROLL for (int v = 0; v < vectors; v++) {
            const Vector factor = load_vector(b + k->own + v * LANES, tail);
            UNROLL for (int i = 0; i < rows; i++)
                sums[i][v] += load_vector(a[i] + k->source + v * LANES, tail) * factor;
        }
    UNROLL for (int i = 0; i < rows; i++) {
        T *c = p.c + p.rows[i].own + channel;
        UNROLL for (int v = 0; v < vectors; v++, c += LANES) {
            if (p.accumulate) sums[i][v] += load_vector(c, tail);
            store_vector(c, tail, sums[i][v]);
        }
    }
}

/* Fewer rows take more channels at once, so that as many sums are under way. */
INLINE void sum_channel_rows(ChannelSums *p, const int rows) {
    const int vectors = rows < DEPTHWISE_SUMS ? DEPTHWISE_SUMS / rows : LINE_VECTORS;
    const i64 channels = p->channels;
    for (; p->row_count >= rows; p->row_count -= rows, p->rows += rows) {
        i64 c = 0;
        for (; c + vectors * LANES <= channels; c += vectors * LANES) sum_channel_tile(*p, rows, vectors, c, 0);
        for (; vectors > 1 && c + LANES <= channels; c += LANES) sum_channel_tile(*p, rows, 1, c, 0);
        const i64 tail = channels - c; /* Tested here, so that the loop within does not test it. */
        if (tail) sum_channel_tile(*p, rows, 1, c, tail);
    }
}

OUT_OF_LINE void sum_channels(ChannelSums p) {
    sum_channel_rows(&p, DEPTHWISE_SUMS), sum_channel_rows(&p, DEPTHWISE_SUMS / 2), sum_channel_rows(&p, 1);
}

OUT_OF_LINE void sum_runs(const DepthwiseArgs *g, Row *row) {
    Place *pixels = row->end, *taps = pixels + MAX_PIXELS;
    for (i64 i = 0; i < least(MAX_PIXELS, g->width.pixels); i++) pixels[i] = (Place){i * g->source_per_pixel, i * g->pixel_step};
    /* Strided runs may leave pixels out, and would fetch the row from memory in pieces. */
    if (g->direction == BACKWARD && g->width.stride > 1) __builtin_memset(row->pixels, 0, g->width.pixels * g->channels * sizeof(T));
    for (const DepthwiseRun *run = ITEMS(g->runs); run < ITEMS(g->runs) + g->runs.count; run++) {
        i64 depth = 0, done = 0, end = run->pixels;
        if (g->stretches.pieces > 1) { /* Only forward, where a run's pixels are neighbours. */
            const i64 first = run->pixel / g->channels;
            done = row->left > first ? row->left - first : 0, end = least(end, row->right - first);
            if (done >= end) continue;
        }
        for (const Place *line = row->lines; line < row->end; line++)
            for (i64 k = 0; k < run->taps; k++)
                taps[depth++] = (Place){line->source + run->source + k * g->source_per_tap,
                                        line->own + run->weight + k * g->weight_step};
        for (; done < end; done += MAX_PIXELS) {
            const i64 count = least(MAX_PIXELS, end - done);
            const T *a = row->sources + done * g->source_per_pixel;
            T *at = row->pixels + run->pixel + done * g->pixel_step;
            if (g->direction == TO_WEIGHTS) {
                sum_channels((ChannelSums){a, at, row->weights, taps, pixels, depth, count, g->channels, 1});
                count_addition(g, row);
            } else {
                sum_channels((ChannelSums){a, row->weights, at, pixels, taps, count, depth, g->channels, 0});
            }
        }
    }
}

KERNEL(depthwise, DepthwiseArgs) { return sum_rows(args, operands, task, scratch, sum_runs); }
