/* Depthwise convolution under a window of a known width and stride, with at least LANES channels.
   Neighbours share most of their sources, so a strip of pixels loads each of those just once. */
#pragma once
#include "depthwise.h"

#define STRIP 8
#define MAX_WIDTH 7

/* What is known at compile time. */
typedef struct { int width, stride, direction; } Form;

/* Backward, the sources before that of a strip's first tap. */
INLINE int taps_behind(Form f) { return (f.width - 1) / f.stride; }

/* The columns of a strip that lie within their row. */
typedef struct { i64 first, end; } Columns;

typedef struct {
    const Stored *sources, *upcoming; /* Those that the next row is the first to read. */
    Stored *pixels;
    T *weights;
    const Place *lines, *end;
    i64 channels;
    Columns real_sources, real_pixels;
} Strip;

INLINE int strip_sources(Form f) {
    return f.direction == BACKWARD ? taps_behind(f) + STRIP / f.stride : (STRIP - 1) * f.stride + f.width;
}

/* The pixel of a strip that a tap joins to a source, or a negative number. */
INLINE int pixel_of(int source, int tap, Form f) {
    if (f.direction != BACKWARD && (source - tap) % f.stride) return -1;
    const int pixel = f.direction == BACKWARD ? (source - taps_behind(f)) * f.stride + tap : (source - tap) / f.stride;
    return pixel < STRIP ? pixel : -1;
}

/* Runs a statement for each real column `i`, which lies at `at`. At most `lost` come before the first. */
#define EACH_COLUMN(i, at, count, real, lost, ...)                                            \
    UNROLL for (int i = 0; i < (count); i++) {                                                \
        if (__builtin_expect(i >= (real).end, 0)) break;                                      \
        if (i >= (lost) || __builtin_expect(i >= (real).first, 1)) { __VA_ARGS__; }           \
        at += s.channels;                                                                     \
        __asm__("" : "+r"(at)); /* Else GCC keeps a pointer for each column, on the stack. */ \
    }

/* Runs a statement for each real source `x` of a line, with each `tap` and the `pixel` that it leads to. */
#define EACH_PRODUCT(...)                                               \
    const Stored *from = s.sources + line->source + c;                  \
    EACH_COLUMN(j, from, strip_sources(f), s.real_sources, f.width - 1, \
        const Vector x = in_register(load_stored(from));                \
        UNROLL for (int tap = 0; tap < f.width; tap++) {                \
            const int pixel = pixel_of(j, tap, f);                      \
            if (pixel >= 0) __VA_ARGS__;                                \
        })

#define WEIGHT(tap) (*(Vector *)(s.weights + line->own + c + (tap) * s.channels))

/* The new sources that a strip stands for, if the rows have the stride of the columns. */
INLINE int sources_per_strip(Form f) { return f.direction == BACKWARD ? STRIP / f.stride : STRIP * f.stride * f.stride; }

/* A strip hops from pixel to pixel, which the CPU's own prefetching does not foresee. */
INLINE void prefetch_share(const Stored *upcoming, i64 channel, Form f) {
    const char *share = (const char *)(upcoming + channel * sources_per_strip(f));
    UNROLL for (int i = 0; i < sources_per_strip(f) * LANES * (int)sizeof(Stored); i += 64) __builtin_prefetch(share + i, 0, 2);
}

INLINE void strip_to_pixels(const Strip s, const Form f) {
    EACH_VECTOR(c, s.channels) {
        Vector sums[STRIP], weights[MAX_WIDTH];
        prefetch_share(s.upcoming, c, f);
        UNROLL for (int i = 0; i < STRIP; i++) sums[i] = (Vector){0};
        for (const Place *line = s.lines; line < s.end; line++) {
            UNROLL for (int k = 0; k < f.width; k++) weights[k] = WEIGHT(k);
            EACH_PRODUCT(sums[pixel] += x * weights[tap]);
        }
        Stored *to = s.pixels + c;
        EACH_COLUMN(i, to, STRIP, s.real_pixels, f.direction == BACKWARD ? f.stride - 1 : 0, store_stored(to, sums[i]));
    }
}

INLINE void strip_to_weights(const Strip s, const Form f) {
    typedef int LaneMask __attribute__((vector_size(VECTOR_BYTES)));
    LaneMask lanes;
    UNROLL for (int l = 0; l < VECTOR_BYTES / 4; l++) lanes[l] = 4 * l / sizeof(T);
    EACH_VECTOR(c, s.channels) {
        const LaneMask own = lanes >= (int)(next - c); /* A last vector overlaps the one before it. */
        const Stored *at = s.pixels + c;
        Vector pixels[STRIP], sums[MAX_WIDTH];
        prefetch_share(s.upcoming, c, f);
        UNROLL for (int i = 0; i < STRIP; i++) pixels[i] = (Vector){0};
        EACH_COLUMN(i, at, STRIP, s.real_pixels, 0, pixels[i] = load_stored(at));
        for (const Place *line = s.lines; line < s.end; line++) {
            UNROLL for (int k = 0; k < f.width; k++) sums[k] = (Vector){0};
            EACH_PRODUCT(if (__builtin_expect(pixel < s.real_pixels.end, 1)) sums[tap] += x * pixels[pixel]);
            UNROLL for (int k = 0; k < f.width; k++) WEIGHT(k) += (Vector)((LaneMask)sums[k] & own);
        }
    }
}

INLINE void sum_strips(const DepthwiseArgs *g, Row *row, const Form f) {
    const DepthwiseSpan width = g->width;
    const i64 channels = g->channels;
    const Stored *upcoming = row->sources + (width.sources + row->left * f.stride) * channels;
    if (row->lines < row->end) upcoming += (f.direction == BACKWARD ? row->lines : row->end - 1)->source;
    /* Backward, a strip starts at a pixel that the first tap reaches. */
    for (i64 pixel = f.direction == BACKWARD ? -(width.low % f.stride) : row->left; pixel < row->right; pixel += STRIP) {
        const i64 source = f.direction == BACKWARD ? (pixel + width.low) / f.stride - taps_behind(f) : pixel * f.stride - width.low;
        const Strip s = {row->sources + source * channels, upcoming, row->pixels + pixel * channels, row->weights,
                         row->lines, row->end, channels, {-source, width.sources - source}, {-pixel, width.pixels - pixel}};
        if (f.direction == TO_WEIGHTS) strip_to_weights(s, f), count_addition(g, row);
        else strip_to_pixels(s, f);
        upcoming += sources_per_strip(f) * channels;
    }
}

#define STRIPS_KERNEL(name, width, stride)                                                      \
    OUT_OF_LINE void name##_row(const DepthwiseArgs *g, Row *row) {                             \
        if (g->direction == FORWARD) sum_strips(g, row, (Form){width, stride, FORWARD});        \
        else if (g->direction == BACKWARD) sum_strips(g, row, (Form){width, stride, BACKWARD}); \
        else sum_strips(g, row, (Form){width, stride, TO_WEIGHTS});                             \
    }                                                                                           \
    KERNEL(name, DepthwiseArgs) { return sum_rows(args, operands, task, scratch, name##_row); }
