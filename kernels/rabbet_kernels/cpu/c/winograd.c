/* 3 x 3 convolution of stride 1 by Winograd's F(2 x 2, 3 x 3): 16 products for a tile of 2 x 2
   outputs, where the direct way takes 36. The transforms only add and halve.

   A block of tiles is transformed into 16 planes, each plane is multiplied as a matrix, and the
   results are transformed back, all within a thread's scratch. Arrays are contiguous and
   channels-last, with at least LANES channels and filters.

   The transforms mix neighbouring values, which cancel again only to within rounding. That would
   turn an infinity into NaN, drown what lies beside a huge value, and let a pixel through a tap of
   zero. So such tiles, and all tiles under such a kernel, are summed directly. */
#include "typed.h"

#define ROWS 6
#define TALL_ROWS 16
#define AT(pointer) (*(Vector *)(pointer))

#define OUTLIER_EXPONENT 13 /* From 8,192 on, which takes in the no-data value -9999. */
#define TINY_TAP 0x1p-13f   /* As a share of the nine together. */
#define HUGE_TAPS 0x1p64f   /* Smaller ones cannot overflow unless a pixel is an outlier. */

/* A lane is marked if it is negative. */
typedef int Marks __attribute__((vector_size(VECTOR_BYTES)));

INLINE int any_marked(Marks marks) {
    typedef int Quad __attribute__((vector_size(16)));
    union { Marks whole; Quad quads[VECTOR_BYTES / 16]; } parts = {marks};
    Quad quad = parts.quads[0];
    UNROLL for (int i = 1; i < VECTOR_BYTES / 16; i++) quad |= parts.quads[i];
    return (quad[0] | quad[1] | quad[2] | quad[3]) < 0;
}

/* The sum carries into the sign if the exponent is too large, as those of infinity and NaN are. */
INLINE Marks outliers(Vector x) {
    typedef unsigned Bits __attribute__((vector_size(VECTOR_BYTES)));
    return (Marks)(((Bits)x + ((129 - OUTLIER_EXPONENT) << 23)) ^ (Bits)x);
}

/* The last vector of a row overlaps the one before it, and so stays within the row. */
#define EACH_VECTOR(c, length) \
    for (i64 next = 0, c; c = least(next, (length) - LANES), next < (length); next += LANES)

typedef struct { i64 height, width, channels; } Images;

typedef struct {
    Images x, y;
    i64 top, left;        /* The padding. */
    i64 down, across;     /* The tiles of an image. */
    i64 tiles, per_task, per_block;
    i64 panel_width, panels, panels_per_task;
    i64 weight_rows;      /* The channels, and room for a last register tile to overhang. */
    i64 kernel_strides[4];
} Layout;

/* Transformed weights, and their gradients, are laid out as (panel, plane, channel, filter). */
INLINE i64 weight_plane(const Layout *s) { return s->weight_rows * s->panel_width; }
/* The odd vector keeps the 16 planes from all falling into one set of the cache. */
INLINE i64 tile_plane(const Layout *s, i64 width) { return (s->per_block + ROWS) * width | LANES; }

typedef struct { i64 image, row, column; } Corner;

INLINE Corner corner_of(const Layout *s, i64 tile) {
    const i64 line = tile / s->across;
    return (Corner){line / s->down, line % s->down * 2, tile % s->across * 2};
}

INLINE void advance(const Layout *s, Corner *at) {
    if ((at->column += 2) == 2 * s->across) at->column = 0, at->row += 2;
    if (at->row == 2 * s->down) at->row = 0, at->image++;
}

/* The side x side pixels from a corner on. Those outside the image are `outside`. */
INLINE void find_pixels(T **pixels, int side, T *base, Images in, Corner at, T *outside) {
    const i64 line = in.width * in.channels;
    T *first = base + (at.image * in.height + at.row) * line + at.column * in.channels;
    UNROLL for (int i = 0; i < side; i++)
        UNROLL for (int j = 0; j < side; j++) pixels[i * side + j] = first + i * line + j * in.channels;
    UNROLL for (int i = 0; i < side; i++) {
        if (__builtin_expect((__UINT64_TYPE__)(at.row + i) >= in.height, 0))
            UNROLL for (int j = 0; j < side; j++) pixels[i * side + j] = outside;
        if (__builtin_expect((__UINT64_TYPE__)(at.column + i) >= in.width, 0))
            UNROLL for (int j = 0; j < side; j++) pixels[j * side + i] = outside;
    }
}

/* Fetches what the next row of tiles will need in this pixel's place. */
INLINE void prefetch_below(const T *pixel, Images in) {
    __builtin_prefetch(pixel + 2 * in.width * in.channels, 0, 2);
}

static const T zeros[MAX_CHANNELS];

/* Returns a bit for each tile that holds an outlier. */
OUT_OF_LINE i64 transform_inputs(const Layout *s, T *x, i64 first, i64 count, T *planes) {
    const i64 channels = s->x.channels, plane = tile_plane(s, channels);
    i64 spoiled = 0, tile = 0;
    for (Corner at = corner_of(s, first); tile < count; tile++, advance(s, &at), planes += channels) {
        Marks marks = {0};
        T *pixels[16];
        find_pixels(pixels, 4, x, s->x, (Corner){at.image, at.row - s->top, at.column - s->left}, (T *)zeros);
        EACH_VECTOR(c, channels) {
            Vector d[4][4];
            UNROLL for (int i = 0; i < 4; i++) {
                T **p = pixels + 4 * i;
                const Vector a = AT(p[0] + c), b = AT(p[1] + c), e = AT(p[2] + c), f = AT(p[3] + c);
                if (i >= 2) prefetch_below(p[2] + c, s->x), prefetch_below(p[3] + c, s->x);
                marks |= outliers(a), marks |= outliers(b), marks |= outliers(e), marks |= outliers(f);
                d[i][0] = a - e, d[i][1] = b + e, d[i][2] = e - b, d[i][3] = b - f;
            }
            UNROLL for (int j = 0; j < 4; j++) {
                T *to = planes + j * plane + c;
                AT(to) = d[0][j] - d[2][j], AT(to + 4 * plane) = d[1][j] + d[2][j];
                AT(to + 8 * plane) = d[2][j] - d[1][j], AT(to + 12 * plane) = d[1][j] - d[3][j];
            }
        }
        spoiled |= (i64)any_marked(marks) << tile;
    }
    return spoiled;
}

/* The filter at which a vector of a panel starts. */
INLINE i64 filter_at(const Layout *s, i64 panel, int vector) {
    return least(panel * s->panel_width + vector * LANES, s->y.channels - LANES);
}

INLINE int vectors_in(const Layout *s, i64 panel) {
    return least(s->y.channels - panel * s->panel_width + LANES - 1, s->panel_width) / LANES;
}

/* c[row][width] = or += the sum over depth of a[row, depth] * b[depth][width]. */
typedef struct { const T *a, *b; T *c; i64 row_stride, depth_stride, depth, width; int accumulate; } Product;

INLINE int multiply_rows(const Product *p, i64 first, const int rows, const int vectors,
                         const i64 row_stride) {
    Vector sums[TALL_ROWS][TILE_VECTORS];
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = (Vector){0};
    const i64 depth_stride = p->depth_stride, width = p->width;
    const T *a = p->a + first * row_stride;
    for (const T *b = p->b, *end = b + p->depth * width; b < end; b += width, a += depth_stride)
        UNROLL for (int i = 0; i < rows; i++)
            UNROLL for (int v = 0; v < vectors; v++) sums[i][v] += a[i * row_stride] * AT(b + v * LANES);
    T *const start = p->c + first * width, *c = start;
    if (p->accumulate)
        UNROLL for (int i = 0; i < rows; i++, c += width)
            UNROLL for (int v = 0; v < vectors; v++) sums[i][v] += AT(c + v * LANES);
    c = start;
    UNROLL for (int i = 0; i < rows; i++, c += width)
        UNROLL for (int v = 0; v < vectors; v++) AT(c + v * LANES) = sums[i][v];
    return rows;
}

/* Rows are rounded up to a register tile, and vectors to a power of two. Both have room. */
OUT_OF_LINE void multiply(const Product *p, i64 rows, int vectors) {
    const i64 stride = p->row_stride;
    for (i64 i = 0; i < rows;) {
        /* With one vector, each product loads an element of a. From a constant offset, AVX-512
           does both in one instruction. */
        const int is_tall = LANES == TALL_ROWS && vectors == 1 && rows - i >= TALL_ROWS;
        if (is_tall && stride == 1) i += multiply_rows(p, i, TALL_ROWS, 1, 1);
        else if (is_tall && stride == LANES) i += multiply_rows(p, i, TALL_ROWS, 1, LANES);
        else if (vectors == 1 && rows - i > ROWS) i += multiply_rows(p, i, 2 * ROWS, 1, stride);
        else if (vectors == 1) i += multiply_rows(p, i, ROWS, 1, stride);
        else if (vectors == 2 && rows - i <= 4) i += multiply_rows(p, i, 4, 2, stride);
        else if (vectors == 2 || TILE_VECTORS == 2) i += multiply_rows(p, i, ROWS, 2, stride);
        else i += multiply_rows(p, i, ROWS, TILE_VECTORS, stride);
    }
}

/* The pairs of an input and an output pixel that a tap joins, in the `chosen` tiles of a block.
   The inputs are copied into a matrix. Padding is skipped. */
typedef struct { i64 count; T *outputs[4 * MAX_BLOCK]; } Pairs;

OUT_OF_LINE void find_pairs(const Layout *s, T *x, T *y, i64 first, i64 chosen, int tap, T *inputs, Pairs *pairs) {
    pairs->count = 0;
    for (Corner at = corner_of(s, first); chosen; chosen >>= 1, advance(s, &at))
        for (int i = 0; i < 4 * (chosen & 1); i++) {
            const Corner to = {at.image, at.row + i / 2, at.column + i % 2};
            T *input, *output;
            find_pixels(&output, 1, y, s->y, to, 0);
            find_pixels(&input, 1, x, s->x, (Corner){to.image, to.row + tap / 3 - s->top, to.column + tap % 3 - s->left}, 0);
            if (!input || !output) continue;
            EACH_VECTOR(c, s->x.channels) AT(inputs + c) = AT(input + c);
            pairs->outputs[pairs->count++] = output, inputs += s->x.channels;
        }
}

OUT_OF_LINE void copy_panel_row(const Layout *s, i64 panel, T *to, const T *filters) {
    for (int v = 0; v < s->panel_width / LANES; v++) AT(to + v * LANES) = AT(filters + filter_at(s, panel, v));
}

/* Marks the filters that have a tap of zero, several taps that are as good as zero, or a huge one.
   One or two tiny taps are bound to turn up in any large kernel. */
INLINE Marks uneven_taps(const Vector taps[9]) {
    Vector sizes[9], total = {0};
    Marks marks = {0}, tiny = {0};
    UNROLL for (int i = 0; i < 9; i++) total += sizes[i] = (Vector)((Marks)taps[i] & 0x7fffffff);
    /* Sizes are in the order of their bits, and a difference of those is cheaper than a comparison. */
    const Marks least_size = (Marks)(total * TINY_TAP);
    UNROLL for (int i = 0; i < 9; i++) marks |= (Marks)sizes[i] - 1, tiny += ((Marks)sizes[i] - least_size) >> 31;
    return marks | (tiny + 2) | ~(total < HUGE_TAPS);
}

/* One task for each panel, which also notes whether its taps are uneven. The kernel may have any
   strides. */
KERNEL(transform_kernel) {
    const Layout *s = (const Layout *)args;
    const i64 *strides = s->kernel_strides, plane = weight_plane(s);
    Marks marks = {0};
    for (i64 c = 0; c < s->x.channels; c++)
        for (int v = 0; v < s->panel_width / LANES; v++) {
            const T *from = (const T *)operands[0] + c * strides[2] + filter_at(s, task, v);
            T *to = (T *)operands[1] + task * 16 * plane + c * s->panel_width + v * LANES;
            Vector g[3][4], taps[9];
            UNROLL for (int i = 0; i < 3; i++, from += strides[0]) {
                const Vector a = AT(from), b = AT(from + strides[1]), e = AT(from + 2 * strides[1]);
                taps[3 * i] = a, taps[3 * i + 1] = b, taps[3 * i + 2] = e;
                g[i][0] = a, g[i][1] = (a + e + b) / 2, g[i][2] = (a + e - b) / 2, g[i][3] = e;
            }
            UNROLL for (int j = 0; j < 4; j++, to += plane) {
                AT(to) = g[0][j], AT(to + 4 * plane) = (g[0][j] + g[2][j] + g[1][j]) / 2;
                AT(to + 8 * plane) = (g[0][j] + g[2][j] - g[1][j]) / 2, AT(to + 12 * plane) = g[2][j];
            }
            marks |= uneven_taps(taps);
        }
    ((int *)operands[2])[task] = any_marked(marks);
    return 0;
}

OUT_OF_LINE void restore_outputs(const Layout *s, T *y, i64 first, i64 count, i64 panel, const T *planes) {
    const i64 plane = tile_plane(s, s->panel_width), vectors = vectors_in(s, panel);
    T ignored[MAX_CHANNELS], *pixels[4];
    for (Corner at = corner_of(s, first); count--; advance(s, &at), planes += s->panel_width) {
        find_pixels(pixels, 2, y, s->y, at, ignored);
        for (int v = 0; v < vectors; v++) {
            const T *from = planes + v * LANES;
            Vector m[4][2];
            UNROLL for (int i = 0; i < 4; i++, from += 4 * plane) {
                const Vector b = AT(from + plane), e = AT(from + 2 * plane);
                m[i][0] = AT(from) + (b + e), m[i][1] = (b - e) - AT(from + 3 * plane);
            }
            const i64 filter = filter_at(s, panel, v);
            UNROLL for (int i = 0; i < 4; i++) prefetch_below(pixels[i] + filter, s->y);
            UNROLL for (int j = 0; j < 2; j++) {
                AT(pixels[j] + filter) = m[0][j] + (m[1][j] + m[2][j]);
                AT(pixels[2 + j] + filter) = (m[1][j] - m[2][j]) - m[3][j];
            }
        }
    }
}

/* Overwrites the `chosen` tiles of a block, by a product for each tap. */
OUT_OF_LINE void convolve_directly(const Layout *s, T *x, const T *kernel, T *y, i64 first, i64 chosen, T *scratch) {
    const i64 channels = s->x.channels, width = s->panel_width, *strides = s->kernel_strides;
    T *weights = scratch, *products = weights + channels * width, *inputs = products + 4 * tile_plane(s, width);
    Corner at = corner_of(s, first);
    for (i64 rest = chosen; rest; rest >>= 1, advance(s, &at))
        for (i64 row = at.row; rest & 1 && row < least(at.row + 2, s->y.height); row++)
            __builtin_memset(y + ((at.image * s->y.height + row) * s->y.width + at.column) * s->y.channels, 0,
                             least(2, s->y.width - at.column) * s->y.channels * sizeof(T));
    for (int tap = 0; tap < 9; tap++) {
        Pairs pairs;
        find_pairs(s, x, y, first, chosen, tap, inputs, &pairs);
        for (i64 panel = 0; panel < s->panels; panel++) {
            const T *from = kernel + tap / 3 * strides[0] + tap % 3 * strides[1];
            for (i64 c = 0; c < channels; c++) copy_panel_row(s, panel, weights + c * width, from + c * strides[2]);
            multiply(&(Product){inputs, weights, products, channels, 1, channels, width}, pairs.count, vectors_in(s, panel));
            for (int v = 0; v < vectors_in(s, panel); v++) {
                /* A last vector that overlaps adds only the lanes that are its own. */
                const i64 filter = panel * width + v * LANES, shared = filter - filter_at(s, panel, v);
                const i64 tail = shared ? LANES - shared : 0;
                for (i64 i = 0; i < pairs.count; i++) {
                    T *to = pairs.outputs[i] + filter;
                    store_vector(to, tail, load_vector(to, tail) + load_vector(products + i * width + v * LANES + shared, tail));
                }
            }
        }
    }
}

INLINE i64 all_tiles(i64 count) { return ((i64)1 << count) - 1; }

KERNEL(convolve) {
    const Layout *s = (const Layout *)args;
    const i64 channels = s->x.channels, width = s->panel_width;
    const i64 wide = tile_plane(s, channels), narrow = tile_plane(s, width);
    T *x = (T *)operands[0], *y = (T *)operands[4], *outputs = scratch, *inputs = outputs + 16 * narrow;
    int is_uneven = 0;
    for (i64 panel = 0; panel < s->panels; panel++) is_uneven |= ((const int *)operands[3])[panel];
    const i64 end = least((task + 1) * s->per_task, s->tiles);
    for (i64 first = task * s->per_task; first < end; first += s->per_block) {
        const i64 count = least(s->per_block, end - first);
        const i64 spoiled = is_uneven ? all_tiles(count) : transform_inputs(s, x, first, count, inputs);
        const T *weights = (const T *)operands[2];
        for (i64 panel = 0; spoiled != all_tiles(count) && panel < s->panels; panel++) {
            for (int i = 0; i < 16; i++, weights += weight_plane(s)) {
                const Product p = {inputs + i * wide, weights, outputs + i * narrow,
                                   channels, 1, channels, width};
                multiply(&p, count, vectors_in(s, panel));
            }
            restore_outputs(s, y, first, count, panel, outputs);
        }
        if (spoiled) convolve_directly(s, x, (const T *)operands[1], y, first, spoiled, scratch);
    }
    return 0;
}

/* The transpose of `restore_outputs`. Returns whether it met an outlier. */
OUT_OF_LINE int transform_gradients(const Layout *s, T *dy, i64 first, i64 count, i64 panel, T *planes) {
    const i64 plane = tile_plane(s, s->panel_width), vectors = vectors_in(s, panel);
    Marks marks = {0};
    for (Corner at = corner_of(s, first); count--; advance(s, &at), planes += s->panel_width) {
        T *pixels[4];
        find_pixels(pixels, 2, dy, s->y, at, (T *)zeros);
        for (int v = 0; v < vectors; v++) {
            Vector m[2][4];
            const i64 filter = filter_at(s, panel, v);
            UNROLL for (int i = 0; i < 4; i++) prefetch_below(pixels[i] + filter, s->y);
            UNROLL for (int i = 0; i < 2; i++) {
                const Vector a = AT(pixels[2 * i] + filter), b = AT(pixels[2 * i + 1] + filter);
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
typedef struct { T *x, *dy, *sums; i64 start, end, first_panel, end_panel; } Share;

/* Gives up, and returns 0, at an outlier. */
INLINE int correlate_transformed(const Layout *s, const Share *t, T *scratch) {
    const i64 channels = s->x.channels, width = s->panel_width;
    const i64 wide = tile_plane(s, channels), narrow = tile_plane(s, width);
    T *gradients = scratch, *inputs = gradients + 16 * narrow;
    for (i64 first = t->start; first < t->end; first += s->per_block) {
        const i64 count = least(s->per_block, t->end - first);
        if (transform_inputs(s, t->x, first, count, inputs)) return 0;
        T *sums = t->sums;
        for (i64 panel = t->first_panel; panel < t->end_panel; panel++) {
            if (transform_gradients(s, t->dy, first, count, panel, gradients)) return 0;
            for (int i = 0; i < 16; i++, sums += weight_plane(s)) {
                const Product p = {inputs + i * wide, gradients + i * narrow, sums,
                                   1, channels, count, width, first > t->start};
                multiply(&p, channels, vectors_in(s, panel));
            }
        }
    }
    return 1;
}

/* Leaves the taps themselves in the first nine planes. */
OUT_OF_LINE void correlate_directly(const Layout *s, const Share *t, T *scratch) {
    const i64 channels = s->x.channels, width = s->panel_width;
    T *gradients = scratch, *inputs = gradients + 4 * tile_plane(s, width);
    for (i64 first = t->start; first < t->end; first += s->per_block)
        for (int tap = 0; tap < 9; tap++) {
            Pairs pairs;
            find_pairs(s, t->x, t->dy, first, all_tiles(least(s->per_block, t->end - first)), tap, inputs, &pairs);
            for (i64 panel = t->first_panel; panel < t->end_panel; panel++) {
                for (i64 i = 0; i < pairs.count; i++) copy_panel_row(s, panel, gradients + i * width, pairs.outputs[i]);
                T *sums = t->sums + ((panel - t->first_panel) * 16 + tap) * weight_plane(s);
                const Product p = {inputs, gradients, sums, 1, channels, pairs.count, width, first > t->start};
                multiply(&p, channels, vectors_in(s, panel));
            }
        }
}

/* Each run of tiles writes a partial sum of its own, and notes for each panel if that is direct. */
KERNEL(correlate) {
    const Layout *s = (const Layout *)args;
    const i64 groups = (s->panels - 1) / s->panels_per_task + 1, part = task / groups;
    const i64 first_panel = task % groups * s->panels_per_task;
    const Share t = {(T *)operands[0], (T *)operands[1],
                     (T *)operands[2] + (part * s->panels + first_panel) * 16 * weight_plane(s),
                     part * s->per_task, least((part + 1) * s->per_task, s->tiles),
                     first_panel, least(first_panel + s->panels_per_task, s->panels)};
    const int is_direct = !correlate_transformed(s, &t, scratch);
    if (is_direct) correlate_directly(s, &t, scratch);
    for (i64 panel = t.first_panel; panel < t.end_panel; panel++) ((int *)operands[3])[part * s->panels + panel] = is_direct;
    return 0;
}

/* The transpose of `transform_kernel`, on the total of the partial sums. Direct ones are added last. */
KERNEL(restore_kernel) {
    const Layout *s = (const Layout *)args;
    const i64 plane = weight_plane(s), tap = s->x.channels * s->y.channels;
    const i64 parts = (s->tiles - 1) / s->per_task + 1;
    for (i64 c = task * ROWS; c < least((task + 1) * ROWS, s->x.channels); c++)
        for (i64 panel = 0; panel < s->panels; panel++)
            for (int v = 0; v < vectors_in(s, panel); v++) {
                const T *from = (const T *)operands[0] + panel * 16 * plane + c * s->panel_width + v * LANES;
                const int *is_direct = (const int *)operands[1] + panel;
                T *to = (T *)operands[2] + c * s->y.channels + filter_at(s, panel, v);
                Vector g[4][3];
                for (int i = 0; i < 4; i++) {
                    Vector u[4] = {0};
                    for (i64 part = 0; part < parts; part++)
                        if (!is_direct[part * s->panels])
                            UNROLL for (int j = 0; j < 4; j++) u[j] += AT(from + (part * s->panels * 16 + 4 * i + j) * plane);
                    g[i][0] = u[0] + (u[1] + u[2]) / 2, g[i][1] = (u[1] - u[2]) / 2, g[i][2] = (u[1] + u[2]) / 2 + u[3];
                }
                for (int j = 0; j < 3; j++) {
                    AT(to + j * tap) = g[0][j] + (g[1][j] + g[2][j]) / 2, AT(to + (3 + j) * tap) = (g[1][j] - g[2][j]) / 2;
                    AT(to + (6 + j) * tap) = (g[1][j] + g[2][j]) / 2 + g[3][j];
                }
                for (i64 part = 0; part < parts; part++)
                    for (int i = 0; is_direct[part * s->panels] && i < 9; i++)
                        AT(to + i * tap) += AT(from + (part * s->panels * 16 + i) * plane);
            }
    return 0;
}
