/* Convolution along one axis, of stride 1, by Winograd's method. With the kernel turned round, it
   is also the input's gradient. It has two forms, in neither of which an output depends on a pixel
   outside its window.

   As winograd.h explains, a block with an outlier is summed directly, and so is a panel with uneven taps. */
#include "epilogue.h"
#include "sequence_tiles.h"

/* F(2, 3) has tiles of two outputs. Each three taps take 4 products for them in place of 6, one in each
   plane. Two taps that are left over take 3, and one takes 2. A plane sums over all groups of taps,
   and the outputs are m0 + m1 + m2 and m1 - m2 - m3. */

/* The matrix at which each plane starts. The last is the end of the fourth. */
typedef struct { i64 at[5]; } PlaneStarts;

INLINE PlaneStarts plane_starts(i64 taps) {
    const i64 whole = taps / 3, rest = taps % 3, groups[4] = {whole + (rest > 0), whole + (rest > 1), whole, whole + (rest > 0)};
    PlaneStarts starts = {0};
    for (int i = 0; i < 4; i++) starts.at[i + 1] = starts.at[i] + groups[i];
    return starts;
}

/* `size` is that of a tap's matrix. Returns the filters with uneven taps. */
INLINE Marks mix_taps_for_twos(const T *from, i64 taps, i64 size, T *to) {
    const PlaneStarts starts = plane_starts(taps);
    Marks marks = {0};
    for (i64 tap = 0; tap < taps; tap += 3, from += 3 * size, to += size)
        EACH_VECTOR(c, size) {
            const int count = least(taps - tap, 3);
            const Vector g[3] = {AT(from + c), AT(from + (count > 1) * size + c), AT(from + (count - 1) * size + c)};
#define WEIGHTS_IN(plane) AT(to + starts.at[plane] * size + c)
            WEIGHTS_IN(0) = g[0], WEIGHTS_IN(3) = g[2];
            if (count == 3) WEIGHTS_IN(1) = (g[0] + g[2] + g[1]) / 2, WEIGHTS_IN(2) = (g[0] + g[2] - g[1]) / 2;
            if (count == 2) WEIGHTS_IN(1) = g[0] + g[1];
            if (count > 1) marks |= count == 3 ? uneven_taps(g, 3, 1) : uneven_taps(g, 2, 1);
        }
    return marks;
}

/* Each tile becomes a row, with the four planes side by side. */
OUT_OF_LINE void mix_pixels_for_twos(TileBlock *block) {
    const i64 channels = block->args->geometry.x.channels, taps = block->args->taps;
    const PlaneStarts starts = plane_starts(taps);
    for (i64 t = 0; t < block->tiles; t++) {
        const T *d = block->pixels + block->starts[t];
        T *to = block->mixed + (block->mixed_starts[t] = t * (starts.at[4] * channels | LANES));
        for (i64 tap = 0; tap < taps; tap += 3, d += 3 * channels, to += channels)
            EACH_VECTOR(c, channels) {
#define PIXEL(i) AT(d + (i) * channels + c)
#define INPUTS_IN(plane) AT(to + starts.at[plane] * channels + c)
                const Vector a = PIXEL(0), b = PIXEL(1);
                if (taps - tap == 1) INPUTS_IN(0) = a, INPUTS_IN(3) = -b;
                else if (taps - tap == 2) INPUTS_IN(0) = a - b, INPUTS_IN(1) = b, INPUTS_IN(3) = b - PIXEL(2);
                else {
                    const Vector e = PIXEL(2), f = PIXEL(3);
                    INPUTS_IN(0) = a - e, INPUTS_IN(1) = b + e, INPUTS_IN(2) = e - b, INPUTS_IN(3) = b - f;
                }
            }
    }
}

INLINE void multiply_for_twos(const TileBlock *block, TapPanel panel, T *sums) {
    const PlaneStarts starts = plane_starts(block->args->taps);
    T *m[4];
    for (int i = 0; i < 4; i++) {
        const Factors f = {1, starts.at[i], block->args->taps + starts.at[i], starts.at[i + 1] - starts.at[i]};
        multiply_factors(block, panel, f, m[i] = sums_of(block, sums, i), 0, 0);
    }
    EACH_VECTOR(c, block->tiles * block->args->geometry.panel_width) {
        const Vector m1 = AT(m[1] + c), m2 = AT(m[2] + c);
        AT(m[0] + c) += m1 + m2, AT(m[1] + c) = (m1 - m2) - AT(m[3] + c);
    }
}

/* F(n, n) has tiles of n outputs, and groups of n taps g over the pixels d. Output i needs
   d[i + j] * g[j], and output j needs d[i + j] * g[i]. One product serves that pair: d[i + j] * (g[j] - g[i])
   is added to the first and taken from the second. What output i then lacks is
   (d[i] + ... + d[i + n - 1]) * g[i]. That makes n (n + 1) / 2 products in place of n * n.

   Pixels often share an offset, which that sum would multiply, and its rounding with it. So all this
   is done with every other pixel and tap negated, which negates every other output. */

#define EACH_PAIR(i, j, n) for (i64 i = 0; i < (n); i++) for (i64 j = i + 1; j < (n); j++)

INLINE T sign_at(i64 i) { return i % 2 ? -1 : 1; }

INLINE Marks mix_taps_for_pairs(const T *from, i64 taps, i64 n, i64 size, T *to) {
    Marks marks = {0};
    for (i64 tap = 0; tap + n <= taps; tap += n, from += n * size) {
        EACH_PAIR(i, j, n) /* The pixel's sign is in these. */
            for (i64 c = 0; c < size; c += LANES, to += LANES)
                AT(to) = sign_at(i) * AT(from + j * size + c) - sign_at(j) * AT(from + i * size + c);
        EACH_VECTOR(c, size) {
            Vector g[MAX_TILE];
            for (i64 i = 0; i < n; i++) g[i] = AT(from + i * size + c);
            marks |= uneven_taps(g, n, n / 2);
        }
    }
    return marks;
}

/* The alternating sum of n pixels from each one on. A running one would remember pixels outside the window. */
OUT_OF_LINE void mix_pixels_for_pairs(TileBlock *block) {
    const i64 channels = block->args->geometry.x.channels, n = block->args->tile;
    const T *pixels = block->pixels;
    T *totals = block->mixed;
    EACH_VECTOR(c, totals - pixels - (n - 1) * channels) {
        Vector total = AT(pixels + c + (n - 1) * channels);
        for (i64 j = n - 2; j >= 0; j--) total = AT(pixels + c + j * channels) - total;
        AT(totals + c) = total;
    }
    for (i64 t = 0; t < block->tiles; t++) block->mixed_starts[t] = block->starts[t];
}

INLINE void multiply_for_pairs(const TileBlock *block, TapPanel panel, T *sums) {
    const i64 n = block->args->tile, grouped = block->args->taps / n * n;
    for (i64 tap = 0; tap < grouped; tap++)
        multiply_factors(block, panel, (Factors){1, tap, tap, 1}, sums_of(block, sums, tap % n), tap >= n, 0);
    for (i64 tap = 0, weight = block->args->taps; tap < grouped; tap += n)
        EACH_PAIR(i, j, n)
            multiply_factors(block, panel, (Factors){0, tap + i + j, weight++, 1}, sums_of(block, sums, i), 1, sums_of(block, sums, j));
    for (i64 i = 1; i < n; i += 2) {
        T *negated = sums_of(block, sums, i);
        EACH_VECTOR(c, block->tiles * block->args->geometry.panel_width) AT(negated + c) = -AT(negated + c);
    }
    multiply_directly(block, panel, grouped, sums);
}

/* One task for each panel, which also notes whether its taps are uneven. */
KERNEL(winograd_transform_taps, WinogradSequenceArgs) {
    const WinogradGeometry *s = &args->geometry;
    const i64 n = args->tile, width = s->panel_width, size = s->x.channels * width;
    T *taps = (T *)operands[1] + task * weight_plane(s), *to = taps;
    for (i64 tap = 0; tap < args->taps; tap++)
        for (i64 c = 0; c < s->x.channels; c++) {
            const T *from = (const T *)operands[0] + tap * args->tap_stride + c * args->channel_stride;
            for (int v = 0; v < width / LANES; v++, to += LANES) AT(to) = AT(from + filter_at(s, task, v));
        }
    const Marks marks = n == 2 ? mix_taps_for_twos(taps, args->taps, size, to) : mix_taps_for_pairs(taps, args->taps, n, size, to);
    ((int *)operands[2])[task] = any_marked(marks);
    return 0;
}

/* One task for each block of tiles and each share of the panels. */
KERNEL(winograd_sequences, WinogradSequenceArgs) {
    const WinogradGeometry *s = &args->geometry;
    const i64 n = args->tile, format = args->format, filters = s->y.channels, width = s->panel_width, plane = tile_plane(s, width);
    const i64 first_panel = task % args->panels.pieces * args->panels.size, first = task / args->panels.pieces * s->per_block;
    const i64 end_panel = least(first_panel + args->panels.size, s->panels);

    T *sums = scratch;
    TileBlock block = {args, least(s->per_block, s->tiles - first), sums + (n == 2 ? 4 : n) * plane};
    const int has_outlier = copy_block(&block, operands[0], first);
    if (!has_outlier) (n == 2 ? mix_pixels_for_twos : mix_pixels_for_pairs)(&block);

    for (i64 p = first_panel; p < end_panel; p++) {
        const TapPanel panel = {(const T *)operands[1] + stored_panel(s, p) * stored_plane(s), vectors_in(s, p)};
        if (has_outlier || is_uneven(s, operands[2], p)) multiply_directly(&block, panel, 0, sums);
        else if (n == 2) multiply_for_twos(&block, panel, sums);
        else multiply_for_pairs(&block, panel, sums);
        for (i64 t = 0; t < block.tiles; t++) {
            const T *from = sums + t * width;
            for (i64 output = block.outputs[t]; output < block.outputs[t + 1]; output++, from += plane)
                for (int v = 0; v < panel.vectors; v++)
                    store_floats(operands[3], output * filters + filter_at(s, p, v), format, AT(from + v * LANES));
        }
    }
    run_epilogue(operands + 4, block.outputs[0], first_panel * width, block.outputs[block.tiles] - block.outputs[0],
                 least(end_panel * width, filters) - first_panel * width);
    return 0;
}
