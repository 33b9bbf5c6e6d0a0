/* Depthwise convolution of contiguous, channels-last arrays, with both gradients. Vectors lie
   along the channels, sums stay in registers, and padding is skipped, never stored.

   Each tap pairs a pixel with a source. The pixels are the output's and the sources the input's,
   except in the input's gradient, where it is the other way round.

   This file walks the rows. Each kernel has its own way to sum one. */
#pragma once
#include "epilogue.h"
#include "stored.h"

#define FINISHED_AT_ONCE 2048 /* Elements, to repay a call of the epilogue. */

/* A pixel or a tap: the offset of its source, and its own in the pixels or the weights. */
typedef struct { i64 source, own; } Place;

/* A row of pixels, with the lines of sources that it reads and the row of weights for each. */
typedef struct {
    const Stored *sources;
    Stored *pixels;
    T *weights;
    Place *lines, *end; /* The thread's scratch is free from `end` on. */
    i64 left, right;    /* The task's own pixels. */
    i64 additions;      /* To each weight's gradient, since the sums were last set aside. */
} Row;

/* Writes the row's pixels, or adds its share to the weights. */
typedef void SumRow(const DepthwiseArgs *g, Row *row);

/* Where a tap finds a pixel's source on one axis, or a negative number if it finds none. */
INLINE i64 source_of(const DepthwiseArgs *g, const DepthwiseSpan *s, i64 pixel, i64 tap) {
    const i64 shift = tap * s->dilation - s->low;
    i64 source = g->direction == BACKWARD ? pixel - shift : pixel * s->stride + shift;
    if (g->direction == BACKWARD && s->stride > 1) source = source % s->stride ? -1 : source / s->stride;
    return source < s->sources ? source : -1;
}

typedef struct { i64 image, z, y; } RowIndex;

INLINE void next_row(const DepthwiseArgs *g, RowIndex *at) {
    if (++at->y == g->height.pixels) at->y = 0, at->z++;
    if (at->z == g->depth.pixels) at->z = 0, at->image++;
}

INLINE void list_lines(const DepthwiseArgs *g, RowIndex at, Row *row) {
    const i64 source_row = g->width.sources * g->channels, weight_row = g->width.size * g->channels;
    Place *line = row->lines;
    for (i64 i = 0; i < g->depth.size; i++) {
        const i64 z = source_of(g, &g->depth, at.z, i), top = (at.image * g->depth.sources + z) * g->height.sources;
        for (i64 j = 0; z >= 0 && j < g->height.size; j++) {
            const i64 y = source_of(g, &g->height, at.y, j);
            if (y >= 0) *line++ = (Place){(top + y) * source_row, (i * g->height.size + j) * weight_row};
        }
    }
    row->end = line;
}

INLINE i64 kernel_size(const DepthwiseArgs *g) { return g->depth.size * g->height.size * g->width.size * g->channels; }

/* Moves the sums into the second set that follows them, before they grow so large that they drift. */
INLINE void count_addition(const DepthwiseArgs *g, Row *row) {
    if (++row->additions < g->long_sum) return;
    T *sums = row->weights;
    for (i64 i = 0, size = kernel_size(g); i < size; i++) sums[size + i] += sums[i], sums[i] = 0;
    row->additions = 0;
}

/* The operands are the sources, the weights and the pixels, or else the sources, the pixels and the
   weights' gradient. Of that, each task writes two partial sums of its own. */
INLINE int sum_rows(const DepthwiseArgs *g, char *const *operands, i64 task, Place *scratch, SumRow *sum_row) {
    Row row = {(Stored *)operands[0], (Stored *)operands[2], (T *)operands[1], scratch};
    row.left = task % g->stretches.pieces * g->stretches.size, task /= g->stretches.pieces;
    row.right = least(row.left + g->stretches.size, g->width.pixels);
    if (g->direction == TO_WEIGHTS) {
        const i64 size = 2 * kernel_size(g);
        row.pixels = (Stored *)operands[1];
        row.weights = __builtin_memset((T *)operands[2] + task * size, 0, size * sizeof(T));
    }
    const i64 first = task * g->rows_per_task, end = least(first + g->rows_per_task, g->rows);
    const i64 plane = first / g->height.pixels, width = g->width.pixels, length = width * g->channels;
    RowIndex at = {plane / g->depth.pixels, plane % g->depth.pixels, first % g->height.pixels};
    row.pixels += first * length;
    for (i64 summed = first, finished = first; summed < end; next_row(g, &at), row.pixels += length) {
        list_lines(g, at, &row);
        sum_row(g, &row);
        const i64 waiting = ++summed - finished;
        if (summed == end || waiting * length >= FINISHED_AT_ONCE)
            run_epilogue(operands + 3, finished * width + row.left, 0, waiting * (row.right - row.left), g->channels), finished = summed;
    }
    return 0;
}
