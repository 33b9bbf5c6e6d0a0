/* Depthwise convolution of contiguous, channels-last arrays of T, with both gradients. Vectors lie
   along the channels, sums stay in registers, and padding is skipped, never stored.

   Each tap pairs a pixel with a source. The pixels are the output's and the sources the input's,
   except in the input's gradient, where it is the other way round. */
#include "typed.h"

#define DEPTHWISE_SUMS 6 /* Vectors of them that are under way at once. */
#define MAX_PIXELS (16 * DEPTHWISE_SUMS)

/* A pixel or a tap: the offset of its source, and its own in the pixels or the weights. */
typedef struct { i64 source, own; } Place;
typedef struct { Place pixels[MAX_PIXELS], lines[MAX_TAPS], taps[MAX_TAPS]; } DepthwiseScratch;
_Static_assert(sizeof(DepthwiseScratch) <= SCRATCH_BYTES, "the taps must fit a thread's scratch");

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
    const int vectors = DEPTHWISE_SUMS / rows;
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

/* Where a tap finds a pixel's source on one axis, or -1 if it finds none. */
INLINE i64 source_of(const DepthwiseArgs *g, const DepthwiseSpan *s, i64 pixel, i64 tap) {
    const i64 shift = tap * s->dilation - s->low;
    if (g->is_backward && (pixel - shift) % s->stride) return -1;
    const i64 source = g->is_backward ? (pixel - shift) / s->stride : pixel * s->stride + shift;
    return source < s->sources ? source : -1;
}

/* Lists the rows of sources that a row of pixels reads, each with its row of weights. */
static i64 list_lines(const DepthwiseArgs *g, i64 row, Place *lines) {
    const i64 plane = row / g->height.pixels, image = plane / g->depth.pixels;
    i64 count = 0;
    for (i64 i = 0; i < g->depth.size; i++) {
        const i64 z = source_of(g, &g->depth, plane % g->depth.pixels, i);
        for (i64 j = 0; z >= 0 && j < g->height.size; j++) {
            const i64 y = source_of(g, &g->height, row % g->height.pixels, j);
            const i64 line = (image * g->depth.sources + z) * g->height.sources + y;
            if (y >= 0)
                lines[count++] = (Place){line * g->width.sources * g->channels,
                                         (i * g->height.size + j) * g->width.size * g->channels};
        }
    }
    return count;
}

INLINE i64 kernel_size(const DepthwiseArgs *g) { return g->depth.size * g->height.size * g->width.size * g->channels; }

/* Moves the sums into the second set that follows them, before they grow so large that they drift. */
OUT_OF_LINE void set_aside(T *sums, i64 size) {
    for (i64 i = 0; i < size; i++) sums[size + i] += sums[i], sums[i] = 0;
}

/* Writes the pixels, or with `to_weights` adds to the weights. */
static void depthwise_rows(const DepthwiseArgs *g, i64 task, DepthwiseScratch *s, const T *sources, T *pixels, T *weights,
                           int to_weights) {
    i64 additions = 0;
    for (i64 i = 0; i < MAX_PIXELS; i++) s->pixels[i] = (Place){i * g->source_per_pixel, i * g->pixel_step};
    const i64 first = task * g->rows_per_task, end = least(first + g->rows_per_task, g->rows);
    for (i64 row = first; row < end; row++) {
        const i64 lines = list_lines(g, row, s->lines), length = g->width.pixels * g->channels;
        /* Strided runs may leave pixels out, and would fetch the row from memory in pieces. */
        if (g->is_backward && g->width.stride > 1) __builtin_memset(pixels + row * length, 0, length * sizeof(T));
        for (const DepthwiseRun *run = ITEMS(g->runs); run < ITEMS(g->runs) + g->runs.count; run++) {
            i64 taps = 0;
            for (const Place *line = s->lines; line < s->lines + lines; line++)
                for (i64 k = 0; k < run->taps; k++)
                    s->taps[taps++] = (Place){line->source + run->source + k * g->source_per_tap,
                                              line->own + run->weight + k * g->weight_step};
            for (i64 done = 0; done < run->pixels; done += MAX_PIXELS) {
                const i64 count = least(MAX_PIXELS, run->pixels - done);
                const T *a = sources + done * g->source_per_pixel;
                T *at = pixels + row * length + run->pixel + done * g->pixel_step;
                if (to_weights) sum_channels((ChannelSums){a, at, weights, s->taps, s->pixels, taps, count, g->channels, 1});
                else sum_channels((ChannelSums){a, weights, at, s->pixels, s->taps, count, taps, g->channels, 0});
                if (to_weights && ++additions == g->long_sum) set_aside(weights, kernel_size(g)), additions = 0;
            }
        }
    }
}

KERNEL(depthwise, DepthwiseArgs) {
    depthwise_rows(args, task, scratch, (T *)operands[0], (T *)operands[2], (T *)operands[1], 0);
    return 0;
}

/* Each task writes two partial sums of its own. */
KERNEL(depthwise_kernel_grad, DepthwiseArgs) {
    const i64 size = 2 * kernel_size(args);
    T *sums = __builtin_memset((T *)operands[2] + task * size, 0, size * sizeof(T));
    depthwise_rows(args, task, scratch, (T *)operands[0], (T *)operands[1], sums, 1);
    return 0;
}
