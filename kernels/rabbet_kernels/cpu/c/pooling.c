/* Pooling of contiguous, channels-last arrays of T, with gradients.
   Each kernel takes one output row at a time, and skips padding. A window is reduced in registers.
   A gradient passes over its row once per tap, while that is in cache. */
#include "epilogue.h"
#include "typed.h"

/* These end a stretch. Masks are slower here, as each load would wait for the store before it. */
typedef T ShortVector __attribute__((vector_size(16), aligned(sizeof(T))));
typedef T Single __attribute__((vector_size(sizeof(T))));

/* What one tap does in one row: `pixels` stretches of `length` elements. Offsets count from the
   start of the input and of the output row. */
typedef struct { i64 input, output, pixels, length, input_step; } PoolPass;

INLINE i64 row_length(const PoolArgs *g) { return g->width.output * g->channels; }

INLINE i64 tap_position(const Span *span, i64 output, i64 tap) {
    return output * span->stride + tap * span->dilation - span->low;
}

/* The taps of one output row, in order. */
typedef struct { i64 image, z, y, tap_z, tap_y, tap_x; } PoolWalk;

INLINE PoolWalk start_walk(const PoolArgs *g, i64 row) {
    const i64 plane = row / g->height.output;
    return (PoolWalk){plane / g->depth.output, plane % g->depth.output, row % g->height.output};
}

OUT_OF_LINE int next_pass(const PoolArgs *g, PoolWalk *w, PoolPass *pass) {
    while (w->tap_z < g->depth.size) {
        const i64 z = tap_position(&g->depth, w->z, w->tap_z), y = tap_position(&g->height, w->y, w->tap_y);
        const PoolReach reach = ITEMS(g->reaches)[w->tap_x];
        const i64 x = tap_position(&g->width, reach.first, w->tap_x);
        if (++w->tap_x == g->width.size) w->tap_x = 0, w->tap_y++;
        if (w->tap_y == g->height.size) w->tap_y = 0, w->tap_z++;
        if (z < 0 || z >= g->depth.input || y < 0 || y >= g->height.input || !reach.outputs) continue;
        const i64 line = (w->image * g->depth.input + z) * g->height.input + y, c = g->channels;
        *pass = (PoolPass){(line * g->width.input + x) * c, reach.first * c, reach.outputs, c, g->width.stride * c};
        /* One long stretch fills whole vectors even with three channels. */
        if (g->width.stride == 1) pass->length *= pass->pixels, pass->pixels = 1;
        return 1;
    }
    return 0;
}

/* Runs a statement on vectors of type V, for each `c` up to `length`. */
#define EACH_STRETCH(length, ...)                                                \
    do {                                                                        \
        i64 c = 0;                                                              \
        for (; c + LANES <= (length); c += LANES) { typedef Vector V; __VA_ARGS__; } \
        for (; c + 16 / sizeof(T) <= (length); c += 16 / sizeof(T)) { typedef ShortVector V; __VA_ARGS__; } \
        for (; c < (length); c++) { typedef Single V; __VA_ARGS__; }            \
    } while (0)
#define HERE(pointer) (*(V *)((pointer) + c))
/* For a value that may be stored again unchanged. Clang would mask that store, which is slow on Zen. */
#define OPAQUE(pointer) (*(volatile V *)((pointer) + c))
#define CHOOSE(mask, a, b) ((V)(((mask) & (__typeof__(mask))(a)) | (~(mask) & (__typeof__(mask))(b))))

/* Runs a statement wherever a tap of `row` meets the input, with the offsets `in` and `out`. */
#define EACH_TAP(...)                                                                   \
    do {                                                                                \
        PoolWalk walk = start_walk(g, row);                                                 \
        for (PoolPass found; next_pass(g, &walk, &found);) {                                \
            const PoolPass p = found;                                                       \
            i64 in = p.input, out = p.output;                                           \
            for (i64 i = 0; i < p.pixels; i++, in += p.input_step, out += p.length)     \
                EACH_STRETCH(p.length, __VA_ARGS__);                                     \
        }                                                                               \
    } while (0)

#define EACH_ROW                                                                        \
    for (i64 row = task * g->rows_per_task, end = least(row + g->rows_per_task, g->rows); \
         row < end; row++)
#define OPERAND(i) ((T *)operands[i])
#define ROW_OF(i) (OPERAND(i) + row * row_length(g))
#define POOL_KERNEL(name)                                                             \
    static void name##_rows(const PoolArgs *, char *const *, i64);                      \
    KERNEL(name, PoolArgs) { return name##_rows(args, operands, task), 0; }             \
    static void name##_rows(const PoolArgs *g, char *const *operands, i64 task)

OUT_OF_LINE void fill_row(T *to, i64 length, T value) { EACH_STRETCH(length, HERE(to) = value - (V){0}); }

static void clear_images(const PoolArgs *g, T *dx, i64 task) {
    const i64 rows = g->depth.output * g->height.output, first = task * g->rows_per_task;
    const i64 image = g->depth.input * g->height.input * g->width.input * g->channels;
    fill_row(dx + first / rows * image, least(g->rows_per_task, g->rows - first) / rows * image, 0);
}

/* The cells of an output's window that are not padding. */
typedef struct { i64 first, count; } Cells;

INLINE Cells cells(const Span *span, i64 output) {
    const i64 start = tap_position(span, output, 0), first = start < 0 ? 0 : start;
    return (Cells){first, least(start + span->size, span->input) - first};
}

/* Whole windows come in one run, and each other window of a row is a run of its own. */
INLINE i64 end_of_run(const PoolArgs *g, i64 first, i64 cells) {
    const Span *s = &g->width;
    return cells < s->size ? first + 1 : least((s->input + s->low - s->size) / s->stride + 1, s->output);
}

/* Divides a row by the number of cells in each window, padding left out. */
OUT_OF_LINE void divide_by_cells(const PoolArgs *g, i64 row, T *to, const T *from) {
    const PoolWalk w = start_walk(g, row);
    const i64 across = cells(&g->depth, w.z).count * cells(&g->height, w.y).count;
    for (i64 first = 0, end; first < g->width.output; first = end) {
        const i64 along = cells(&g->width, first).count, offset = first * g->channels;
        end = end_of_run(g, first, along);
        const T divisor = across * along;
        EACH_STRETCH((end - first) * g->channels, HERE(to + offset) = HERE(from + offset) / divisor);
    }
}

/* A window's cells along each axis, and how far apart they lie. */
typedef struct { i64 planes, lines, pixels, plane, line, pixel; } PoolBox;

/* Reduces the windows of `count` vectors of type V. The first starts at `x + c`, and goes to `y + c`. */
#define REDUCE_WINDOWS(count) do {                                                                      \
    V totals[count];                                                                                    \
    UNROLL for (int v = 0; v < count; v++) totals[v] = (T)(is_max ? -__builtin_inf() : 0) - (V){0};     \
    for (i64 i = 0; i < box.planes; i++)                                                                \
        for (i64 j = 0; j < box.lines; j++)                                                             \
            for (i64 k = 0; k < box.pixels; k++)                                                        \
                UNROLL for (int v = 0; v < count; v++) {                                                \
                    const V cell = (&HERE(x + i * box.plane + j * box.line + k * box.pixel))[v];        \
                    totals[v] = is_max ? CHOOSE((cell > totals[v]) | (cell != cell), cell, totals[v]) : totals[v] + cell; \
                }                                                                                       \
    UNROLL for (int v = 0; v < count; v++) (&HERE(y))[v] = is_max ? totals[v] : totals[v] / divisor;    \
} while (0)

INLINE void pool_stretch(const int is_max, PoolBox box, const T *x, T *y, i64 length) {
    const T divisor = box.planes * box.lines * box.pixels;
    for (; length >= 4 * LANES; length -= 4 * LANES, x += 4 * LANES, y += 4 * LANES) {
        typedef Vector V;
        const i64 c = 0;
        REDUCE_WINDOWS(4);
    }
    EACH_STRETCH(length, REDUCE_WINDOWS(1));
}

INLINE void pool_forward(const int is_max, const PoolArgs *g, char *const *operands, i64 task) {
    const i64 channels = g->channels, line = g->width.input * channels, plane = g->height.input * line;
    const i64 top = task * g->rows_per_task, rows = least(g->rows_per_task, g->rows - top);
    PoolWalk w = start_walk(g, top);
    for (i64 row = top; row < top + rows; row++) {
        const Cells deep = cells(&g->depth, w.z), down = cells(&g->height, w.y);
        const T *x = OPERAND(0) + (w.image * g->depth.input + deep.first) * plane + down.first * line;
        for (i64 first = 0, end; first < g->width.output; first = end) {
            const Cells along = cells(&g->width, first);
            const PoolBox box = {deep.count, down.count, along.count, plane, line, channels};
            end = end_of_run(g, first, along.count);
            /* A run of stride 1 is one stretch. In any other, a pixel's last vector spills into the next ones. */
            const i64 length = (end - first) * channels, step = g->width.stride == 1 ? length : channels;
            const T *from = x + along.first * channels;
            for (i64 at = 0; at < length; at += step, from += g->width.stride * channels)
                pool_stretch(is_max, box, from, ROW_OF(1) + first * channels + at, least(step + LANES - 1 & -LANES, length - at));
        }
        if (++w.y == g->height.output) w.y = 0, w.z++;
        if (w.z == g->depth.output) w.z = 0, w.image++;
    }
    run_epilogue(operands + 2, top * g->width.output, 0, rows * g->width.output, channels);
}

POOL_KERNEL(average_pool) { pool_forward(0, g, operands, task); }
POOL_KERNEL(max_pool) { pool_forward(1, g, operands, task); }

POOL_KERNEL(average_pool_grad) {
    T *dx = OPERAND(1), *share = OPERAND(2) + task * row_length(g);
    clear_images(g, dx, task);
    EACH_ROW {
        divide_by_cells(g, row, share, ROW_OF(0));
        EACH_TAP(HERE(dx + in) += HERE(share + out));
    }
}

/* The first tap that holds the maximum takes the gradient, and leaves 0 for the others. */
POOL_KERNEL(max_pool_grad) {
    T *x = OPERAND(1), *dx = OPERAND(3), *left = OPERAND(4) + task * row_length(g);
    clear_images(g, dx, task);
    EACH_ROW {
        T *y = ROW_OF(2);
        __builtin_memcpy(left, ROW_OF(0), row_length(g) * sizeof(T));
        EACH_TAP(V v = HERE(x + in), grad = OPAQUE(left + out);
                 __auto_type wins = (v == HERE(y + out)) | (v != v);
                 HERE(dx + in) += CHOOSE(wins, grad, (V){0});
                 HERE(left + out) = CHOOSE(wins, (V){0}, grad));
    }
}
