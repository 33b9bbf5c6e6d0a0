/* Winograd's convolution. With the kernel turned round, it is also the input's gradient. */
#include "epilogue.h"
#include "winograd.h"

/* One task for each panel, which also notes whether its taps are uneven. */
KERNEL(winograd_transform_kernel, WinogradConvolveArgs) {
    const WinogradGeometry *s = &args->geometry;
    const i64 plane = weight_plane(s);
    Marks marks = {0};
    for (i64 c = 0; c < s->x.channels; c++)
        for (int v = 0; v < s->panel_width / LANES; v++) {
            const Stored *from = (const Stored *)operands[0] + c * args->channel_stride + filter_at(s, task, v);
            T *to = (T *)operands[1] + task * 16 * plane + c * s->panel_width + v * LANES;
            Vector g[3][4], taps[9];
            UNROLL for (int i = 0; i < 3; i++, from += args->row_stride) {
                const Vector a = load_stored(from), b = load_stored(from + args->column_stride), e = load_stored(from + 2 * args->column_stride);
                taps[3 * i] = a, taps[3 * i + 1] = b, taps[3 * i + 2] = e;
                g[i][0] = a, g[i][1] = (a + e + b) / 2, g[i][2] = (a + e - b) / 2, g[i][3] = e;
            }
            UNROLL for (int j = 0; j < 4; j++, to += plane) {
                AT(to) = g[0][j], AT(to + 4 * plane) = (g[0][j] + g[2][j] + g[1][j]) / 2;
                AT(to + 8 * plane) = (g[0][j] + g[2][j] - g[1][j]) / 2, AT(to + 12 * plane) = g[2][j];
            }
            marks |= uneven_taps(taps, 9, 2);
        }
    ((int *)operands[2])[task] = any_marked(marks);
    return 0;
}

OUT_OF_LINE void restore_outputs(const WinogradGeometry *s, Stored *y, i64 first, i64 count, i64 panel, const T *planes) {
    const i64 width = s->panel_width, plane = tile_plane(s, width), vectors = vectors_in(s, panel);
    const i64 filters = s->y.channels, line = s->y.width * filters;
    EACH_RUN(first, count) {
        const int has_second_row = r.at.row + 1 < s->y.height;
        Stored *row = y + (r.at.image * s->y.height + r.at.row) * line;
        for (int v = 0; v < vectors; v++) {
            const T *tile = planes + r.done * width + v * LANES, *end = tile + r.run * width;
            for (Stored *to = row + r.at.column * filters + filter_at(s, panel, v); tile < end; tile += width) {
                const T *from = tile;
                Vector m[4][2];
                UNROLL for (int i = 0; i < 4; i++, from += 4 * plane) {
                    __asm__("" : "+r"(from)); /* Else GCC keeps a pointer for each plane, on the stack. */
                    const Vector b = AT(from + plane), e = AT(from + 2 * plane);
                    m[i][0] = AT(from) + (b + e), m[i][1] = (b - e) - AT(from + 3 * plane);
                }
                UNROLL for (int j = 0; j < 2; j++, to += filters) {
                    if (j && to >= row + line) break;
                    __builtin_prefetch(to + 2 * line, 0, 2), __builtin_prefetch(to + 3 * line, 0, 2);
                    store_stored(to, m[0][j] + (m[1][j] + m[2][j]));
                    if (has_second_row) store_stored(to + line, (m[1][j] - m[2][j]) - m[3][j]);
                }
            }
        }
    }
}

typedef struct { i64 first, end; } Panels;

INLINE i64 filters_in(const WinogradGeometry *s, Panels panels) {
    return least(panels.end * s->panel_width, s->y.channels) - panels.first * s->panel_width;
}

#define DIRECT_FILTERS 256 /* The most whose sums the scratch holds for a block. */

/* Overwrites some panels of the `chosen` tiles of a block, by a product for each tap. */
OUT_OF_LINE void convolve_directly(const WinogradConvolveArgs *args, Stored *x, const Stored *kernel, Stored *y, i64 first,
                                   i64 chosen, Panels panels, T *scratch) {
    const WinogradGeometry *s = &args->geometry;
    const i64 channels = s->x.channels, width = s->panel_width, filters = (panels.end - panels.first) * width;
    T *weights = scratch, *products = weights + channels * width, *sums = products + 4 * tile_plane(s, width);
    T *inputs = sums + 4 * s->per_block * filters;
    __builtin_memset(sums, 0, (inputs - sums) * sizeof(T));
    for (int tap = 0; tap < 9; tap++) {
        Pairs pairs;
        find_pairs(s, x, y, first, chosen, tap, inputs, &pairs);
        for (i64 panel = panels.first; panel < panels.end; panel++) {
            const Stored *from = kernel + tap / 3 * args->row_stride + tap % 3 * args->column_stride;
            for (i64 c = 0; c < channels; c++) copy_panel_row(s, panel, weights + c * width, from + c * args->channel_stride);
            const PlaneProduct p = {inputs, weights, products, channels, 1, channels, width};
            multiply_plane(&p, pairs.count, vectors_in(s, panel));
            for (int v = 0; v < vectors_in(s, panel); v++) {
                T *to = sums + (panel - panels.first) * width + v * LANES;
                for (i64 i = 0; i < pairs.count; i++) AT(to + pairs.places[i] * filters) += AT(products + i * width + v * LANES);
            }
        }
    }
    for (Corner at = corner_of(s, first); chosen; chosen >>= 1, next_corner(s, &at))
        for (int i = 0; i < 4; i++, sums += filters) {
            Stored *to = chosen & 1 ? pixel_or_none(y, s->y, pixel_in(at, i)) : 0;
            for (int v = 0; to && v * LANES < filters_in(s, panels); v++)
                store_stored(to + filter_at(s, panels.first, v), AT(sums + v * LANES));
        }
}

OUT_OF_LINE void finish_tiles(const WinogradGeometry *s, i64 first, i64 count, Panels panels, Epilogue epilogue) {
    EACH_RUN(first, count) {
        const i64 pixels = least(2 * r.run, s->y.width - r.at.column), rows = least(2, s->y.height - r.at.row);
        const i64 pixel = (r.at.image * s->y.height + r.at.row) * s->y.width + r.at.column;
        const int is_one_stretch = pixels == s->y.width;
        for (i64 row = 0; row < (is_one_stretch ? 1 : rows); row++)
            run_epilogue(epilogue, pixel + row * s->y.width, panels.first * s->panel_width,
                         is_one_stretch ? rows * pixels : pixels, filters_in(s, panels));
    }
}

KERNEL(winograd_convolve, WinogradConvolveArgs) {
    const WinogradGeometry *s = &args->geometry;
    const i64 channels = s->x.channels, width = s->panel_width;
    const i64 input_plane = tile_plane(s, channels), output_plane = tile_plane(s, width);
    Stored *x = (Stored *)operands[0], *kernel = (Stored *)operands[1], *y = (Stored *)operands[4];
    T *outputs = scratch, *inputs = outputs + 16 * output_plane;

    const i64 share = task % args->tiles.pieces, first_panel = task / args->tiles.pieces * args->panels.size;
    const Panels panels = {first_panel, least(first_panel + args->panels.size, s->panels)};
    int is_all_uneven = 1;
    for (i64 panel = panels.first; panel < panels.end; panel++) is_all_uneven &= is_uneven(s, operands[3], panel);

    const i64 end = least((share + 1) * args->tiles.size, s->tiles);
    for (i64 first = share * args->tiles.size; first < end; first += s->per_block) {
        const i64 count = least(s->per_block, end - first);
        const i64 spoiled = is_all_uneven ? all_tiles(count) : transform_inputs(s, x, first, count, inputs);
        for (i64 panel = panels.first; spoiled != all_tiles(count) && panel < panels.end; panel++) {
            const i64 plane = stored_plane(s);
            const T *stored = (const T *)operands[2], *weights = stored + stored_panel(s, panel) * 16 * plane;
            for (int i = 0; i < 16; i++, weights += plane) {
                const T *next = i < 15 ? weights + plane : stored + stored_panel(s, panel + 1) * 16 * plane;
                const PlaneProduct p = {inputs + i * input_plane, weights, outputs + i * output_plane, channels, 1, channels, width,
                                        .ahead = spread_over(count, next, stored_width(s)), .stored_stride = 16 * plane};
                multiply_plane(&p, count, vectors_in(s, panel));
            }
            restore_outputs(s, y, first, count, panel, outputs);
        }
        for (i64 panel = panels.first, most = DIRECT_FILTERS / width; spoiled && panel < panels.end; panel += most)
            convolve_directly(args, x, kernel, y, first, spoiled, (Panels){panel, least(panel + most, panels.end)}, scratch);
        for (i64 panel = panels.first; spoiled != all_tiles(count) && panel < panels.end; panel++)
            if (is_uneven(s, operands[3], panel))
                convolve_directly(args, x, kernel, y, first, all_tiles(count), (Panels){panel, panel + 1}, scratch);
        if (has_epilogue(operands + 5)) finish_tiles(s, first, count, panels, operands + 5);
    }
    return 0;
}
