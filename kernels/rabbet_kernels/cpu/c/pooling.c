/* Pooling of contiguous, channels-last arrays, with gradients. Each kernel takes one output row at a
   time, skips padding, and keeps what belongs to a window in registers. */
#include "epilogue.h"
#include "stored.h"

/* These end a stretch. Masks are slower here, as each load would wait for the store before it. */
typedef T ShortVector __attribute__((vector_size(16), aligned(sizeof(T))));
typedef T Single __attribute__((vector_size(sizeof(T))));

enum { AVERAGE_POOL, MAX_POOL, AVERAGE_POOL_GRAD, MAX_POOL_GRAD };

/* Those that a kernel lacks are 0. x and dx are as large as the input, and y and dy as the output. */
typedef struct { Stored *x, *y, *dy, *dx; } PoolArrays;

/* A window's cells along each axis, and how far apart they lie. */
typedef struct { i64 planes, lines, pixels, plane, line, pixel; } PoolBox;

/* The cells of an output's window that are not padding. */
typedef struct { i64 first, count; } Cells;

INLINE Cells cells(const Span *span, i64 output) {
    const i64 start = output * span->stride - span->low, first = greatest(start, 0);
    return (Cells){first, least(start + span->size, span->input) - first};
}

/* Whole windows come in one run, and each other window of a row is a run of its own. */
INLINE i64 end_of_run(const PoolArgs *g, i64 first, i64 cells) {
    const Span *s = &g->width;
    return cells < s->size ? first + 1 : least((s->input + s->low - s->size) / s->stride + 1, s->output);
}

#define CHOOSE(mask, a, b) ((V)(((mask) & (__typeof__(mask))(a)) | (~(mask) & (__typeof__(mask))(b))))
#ifdef HALF /* Its pixels are whole vectors. */
#define LOAD(array, offset) load_stored(at.array + (offset) + v * LANES)
#define STORE(array, offset, value) store_stored(at.array + (offset) + v * LANES, value)
#else
#define LOAD(array, offset) (((V *)(at.array + (offset)))[v])
#define STORE(array, offset, value) LOAD(array, offset) = value
#endif
#define EACH_WINDOW(count) UNROLL for (int v = 0; v < count; v++)
#define EACH_CELL(cell)                         \
    for (i64 i = 0; i < box.planes; i++)        \
        for (i64 j = 0; j < box.lines; j++)     \
            for (i64 k = 0, cell = in + i * box.plane + j * box.line; k < box.pixels; k++, cell += box.pixel)

/* The windows of `count` vectors of type V, which start at `in` and belong to the outputs from `out` on. */
#define REDUCE_WINDOWS(count) do {                                                                      \
    V totals[count];                                                                                    \
    EACH_WINDOW(count) totals[v] = (T)(kind == MAX_POOL ? -__builtin_inf() : 0) - (V){0};               \
    EACH_CELL(cell) EACH_WINDOW(count) {                                                                \
        const V x = LOAD(x, cell);                                                                      \
        totals[v] = kind == MAX_POOL ? CHOOSE((x > totals[v]) | (x != x), x, totals[v]) : totals[v] + x; \
    }                                                                                                   \
    EACH_WINDOW(count) STORE(y, out, kind == MAX_POOL ? totals[v] : totals[v] / divisor);               \
} while (0)

/* Of a maximum, the first cell that holds it takes the gradient, and leaves 0 for the others. */
#define SHARE_OUT(count) do {                                                                           \
    V left[count], maxima[count];                                                                       \
    EACH_WINDOW(count) {                                                                                \
        left[v] = LOAD(dy, out);                                                                        \
        if (kind == MAX_POOL_GRAD) maxima[v] = LOAD(y, out);                                            \
        else left[v] /= divisor;                                                                        \
    }                                                                                                   \
    EACH_CELL(cell) EACH_WINDOW(count) {                                                                \
        V share = left[v];                                                                              \
        if (kind == MAX_POOL_GRAD) {                                                                    \
            const V x = LOAD(x, cell);                                                                  \
            const __auto_type wins = (x == maxima[v]) | (x != x);                                       \
            share = CHOOSE(wins, share, (V){0}), left[v] = CHOOSE(wins, (V){0}, left[v]);               \
        }                                                                                               \
        STORE(dx, cell, (adds ? LOAD(dx, cell) : (V){0}) + share);                                      \
    }                                                                                                   \
} while (0)

INLINE void pool_stretch(const int kind, const int adds, PoolBox box, PoolArrays at, i64 in, i64 out, i64 length) {
    const T divisor = box.planes * box.lines * box.pixels;
#define IN_STEPS_OF(count, Type)                                                                        \
    for (const i64 step = count * sizeof(Type) / sizeof(T); length >= step; length -= step, in += step, out += step) { \
        typedef Type V;                                                                                 \
        if (kind < AVERAGE_POOL_GRAD) REDUCE_WINDOWS(count);                                            \
        else SHARE_OUT(count);                                                                          \
    }
    IN_STEPS_OF(4, Vector) IN_STEPS_OF(1, Vector)
#ifndef HALF
    IN_STEPS_OF(1, ShortVector) IN_STEPS_OF(1, Single)
#endif
}

/* Unless it `adds`, a gradient writes each cell of the input just once. */
INLINE int pool_rows(const int kind, const int adds, const PoolArgs *g, PoolArrays at, Epilogue epilogue, i64 task) {
    const i64 channels = g->channels, line = g->width.input * channels, plane = g->height.input * line;
    const i64 top = task * g->rows_per_task, rows = least(g->rows_per_task, g->rows - top);
    i64 y = top % g->height.output, z = top / g->height.output % g->depth.output, image = top / g->height.output / g->depth.output;
    for (i64 row = top; row < top + rows; row++) {
        if (adds && !y && !z) __builtin_memset(at.dx + image * g->depth.input * plane, 0, g->depth.input * plane * sizeof(Stored));
        const Cells deep = cells(&g->depth, z), down = cells(&g->height, y);
        const i64 corner = (image * g->depth.input + deep.first) * plane + down.first * line;
        for (i64 first = 0, end; first < g->width.output; first = end) {
            const Cells along = cells(&g->width, first);
            const PoolBox box = {deep.count, down.count, along.count, plane, line, channels};
            end = end_of_run(g, first, along.count);
            /* A run of stride 1 is one stretch. In any other, a pixel's last vector of y spills into the next ones. */
            const i64 length = (end - first) * channels, step = g->width.stride == 1 ? length : channels;
            const i64 reach = kind < AVERAGE_POOL_GRAD ? step + LANES - 1 & -LANES : step, out = (row * g->width.output + first) * channels;
            for (i64 done = 0, in = corner + along.first * channels; done < length; done += step, in += g->width.stride * channels)
                pool_stretch(kind, adds, box, at, in, out + done, least(reach, length - done));
        }
        if (++y == g->height.output) y = 0, z++;
        if (z == g->depth.output) z = 0, image++;
    }
    if (epilogue) run_epilogue(epilogue, top * g->width.output, 0, rows * g->width.output, channels);
    return 0;
}

INLINE int unpool_rows(const int kind, const PoolArgs *g, PoolArrays at, i64 task) {
    return g->tiles_input ? pool_rows(kind, 0, g, at, 0, task) : pool_rows(kind, 1, g, at, 0, task);
}

#define OPERAND(i) ((Stored *)operands[i])
KERNEL(average_pool, PoolArgs) { return pool_rows(AVERAGE_POOL, 0, args, (PoolArrays){OPERAND(0), OPERAND(1)}, operands + 2, task); }
KERNEL(max_pool, PoolArgs) { return pool_rows(MAX_POOL, 0, args, (PoolArrays){OPERAND(0), OPERAND(1)}, operands + 2, task); }
KERNEL(average_pool_grad, PoolArgs) { return unpool_rows(AVERAGE_POOL_GRAD, args, (PoolArrays){.dy = OPERAND(0), OPERAND(1)}, task); }
KERNEL(max_pool_grad, PoolArgs) {
    return unpool_rows(MAX_POOL_GRAD, args, (PoolArrays){.dy = OPERAND(0), .x = OPERAND(1), .y = OPERAND(2), .dx = OPERAND(3)}, task);
}
