/* The gradient of the kernel in Winograd's convolution. */
#include "winograd.h"

/* The transpose of `restore_outputs`. Returns whether it met an outlier. */
OUT_OF_LINE int transform_gradients(const WinogradGeometry *s, Stored *dy, i64 first, i64 count, i64 panel, T *planes) {
    const i64 plane = tile_plane(s, s->panel_width), vectors = vectors_in(s, panel);
    Marks marks = {0};
    for (Corner at = corner_of(s, first); count--; next_corner(s, &at), planes += s->panel_width) {
        Stored *pixels[4];
        find_pixels(pixels, 2, dy, s->y, at, (Stored *)zero_pixel);
        for (int v = 0; v < vectors; v++) {
            Vector m[2][4];
            const i64 filter = filter_at(s, panel, v);
            UNROLL for (int i = 0; i < 4; i++) prefetch_below(pixels[i] + filter, s->y);
            UNROLL for (int i = 0; i < 2; i++) {
                const Vector a = load_stored(pixels[2 * i] + filter), b = load_stored(pixels[2 * i + 1] + filter);
                marks |= outliers(a), marks |= outliers(b);
                m[i][0] = a, m[i][1] = a + b, m[i][2] = a - b, m[i][3] = -b;
            }
            UNROLL for (int j = 0; j < 4; j++) {
                T *to = planes + j * plane + v * LANES;
                AT(to) = m[0][j], AT(to + 4 * plane) = m[0][j] + m[1][j];
                AT(to + 8 * plane) = m[0][j] - m[1][j], AT(to + 12 * plane) = -m[1][j];
            }
        }
    }
    return any_marked(marks);
}

/* A task's share of a kernel's gradient: some tiles, some panels, and 16 planes of sums for each. */
typedef struct { Stored *x, *dy; T *sums; i64 start, end, first_panel, end_panel; } CorrelateTask;

/* Gives up, and returns 0, at an outlier. */
INLINE int correlate_transformed(const WinogradGeometry *s, const CorrelateTask *t, T *scratch) {
    const i64 channels = s->x.channels, width = s->panel_width;
    const i64 input_plane = tile_plane(s, channels), output_plane = tile_plane(s, width);
    T *gradients = scratch, *inputs = gradients + 16 * output_plane;
    for (i64 first = t->start; first < t->end; first += s->per_block) {
        const i64 count = least(s->per_block, t->end - first);
        if (transform_inputs(s, t->x, first, count, inputs)) return 0;
        T *sums = t->sums;
        for (i64 panel = t->first_panel; panel < t->end_panel; panel++) {
            if (transform_gradients(s, t->dy, first, count, panel, gradients)) return 0;
            for (int i = 0; i < 16; i++, sums += weight_plane(s)) {
                const PlaneProduct p = {inputs + i * input_plane, gradients + i * output_plane, sums,
                                        1, channels, count, width, first > t->start};
                multiply_plane(&p, channels, vectors_in(s, panel));
            }
        }
    }
    return 1;
}

/* Leaves the taps themselves in the first nine planes. */
OUT_OF_LINE void correlate_directly(const WinogradGeometry *s, const CorrelateTask *t, T *scratch) {
    const i64 channels = s->x.channels, width = s->panel_width;
    T *gradients = scratch, *inputs = gradients + 4 * tile_plane(s, width);
    for (i64 first = t->start; first < t->end; first += s->per_block)
        for (int tap = 0; tap < 9; tap++) {
            Pairs pairs;
            find_pairs(s, t->x, t->dy, first, all_tiles(least(s->per_block, t->end - first)), tap, inputs, &pairs);
            for (i64 panel = t->first_panel; panel < t->end_panel; panel++) {
                for (i64 i = 0; i < pairs.count; i++) copy_panel_row(s, panel, gradients + i * width, pairs.outputs[i]);
                T *sums = t->sums + ((panel - t->first_panel) * 16 + tap) * weight_plane(s);
                const PlaneProduct p = {inputs, gradients, sums, 1, channels, pairs.count, width, first > t->start};
                multiply_plane(&p, channels, vectors_in(s, panel));
            }
        }
}

/* Each run of tiles writes a partial sum of its own, and notes for each panel if that is direct. */
KERNEL(winograd_correlate, WinogradCorrelateArgs) {
    const WinogradGeometry *s = &args->geometry;
    const i64 groups = (s->panels - 1) / args->panels_per_task + 1, part = task / groups;
    const i64 first_panel = task % groups * args->panels_per_task;
    const CorrelateTask t = {(Stored *)operands[0], (Stored *)operands[1],
                             (T *)operands[2] + (part * s->panels + first_panel) * 16 * weight_plane(s),
                             part * args->tiles_per_part, least((part + 1) * args->tiles_per_part, s->tiles),
                             first_panel, least(first_panel + args->panels_per_task, s->panels)};
    const int is_direct = !correlate_transformed(s, &t, scratch);
    if (is_direct) correlate_directly(s, &t, scratch);
    for (i64 panel = t.first_panel; panel < t.end_panel; panel++) ((int *)operands[3])[part * s->panels + panel] = is_direct;
    return 0;
}

/* The transpose of `winograd_transform_kernel`, on the total of the partial sums. Direct ones are added last. */
KERNEL(winograd_restore_kernel, WinogradCorrelateArgs) {
    const WinogradGeometry *s = &args->geometry;
    const i64 plane = weight_plane(s), tap = s->x.channels * s->y.channels;
    const i64 parts = args->parts;
    for (i64 c = task * TILE_ROWS; c < least((task + 1) * TILE_ROWS, s->x.channels); c++)
        for (i64 panel = 0; panel < s->panels; panel++)
            for (int v = 0; v < vectors_in(s, panel); v++) {
                const T *from = (const T *)operands[0] + panel * 16 * plane + c * s->panel_width + v * LANES;
                const int *is_direct = (const int *)operands[1] + panel;
                Stored *to = (Stored *)operands[2] + c * s->y.channels + filter_at(s, panel, v);
                Vector g[4][3], taps[9];
                for (int i = 0; i < 4; i++) {
                    Vector u[4] = {0};
                    for (i64 part = 0; part < parts; part++)
                        if (!is_direct[part * s->panels])
                            UNROLL for (int j = 0; j < 4; j++) u[j] += AT(from + (part * s->panels * 16 + 4 * i + j) * plane);
                    g[i][0] = u[0] + (u[1] + u[2]) / 2, g[i][1] = (u[1] - u[2]) / 2, g[i][2] = (u[1] + u[2]) / 2 + u[3];
                }
                for (int j = 0; j < 3; j++) {
                    taps[j] = g[0][j] + (g[1][j] + g[2][j]) / 2, taps[3 + j] = (g[1][j] - g[2][j]) / 2;
                    taps[6 + j] = (g[1][j] + g[2][j]) / 2 + g[3][j];
                }
                for (i64 part = 0; part < parts; part++)
                    for (int i = 0; is_direct[part * s->panels] && i < 9; i++)
                        taps[i] += AT(from + (part * s->panels * 16 + i) * plane);
                for (int i = 0; i < 9; i++) store_stored(to + i * tap, taps[i]);
            }
    return 0;
}
