/* 3 x 3 convolution of stride 1 by Winograd's F(2 x 2, 3 x 3): 16 products for a tile of 2 x 2
   outputs, where the direct way takes 36. The transforms only add and halve.

   A block of tiles is transformed into 16 planes, each plane is multiplied as a matrix, and the
   results are transformed back, all within a thread's scratch. Arrays are contiguous and
   channels-last, with at least LANES channels and filters. */
#include "typed.h"

#define ROWS 6
#define TALL_ROWS 16
#define AT(pointer) (*(Vector *)(pointer))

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

OUT_OF_LINE void transform_inputs(const Layout *s, T *x, i64 first, i64 count, T *planes) {
    const i64 channels = s->x.channels, plane = tile_plane(s, channels);
    for (Corner at = corner_of(s, first); count--; advance(s, &at), planes += channels) {
        T *pixels[16];
        find_pixels(pixels, 4, x, s->x, (Corner){at.image, at.row - s->top, at.column - s->left}, (T *)zeros);
        EACH_VECTOR(c, channels) {
            Vector d[4][4];
            UNROLL for (int i = 0; i < 4; i++) {
                T **p = pixels + 4 * i;
                const Vector a = AT(p[0] + c), b = AT(p[1] + c), e = AT(p[2] + c), f = AT(p[3] + c);
                if (i >= 2) prefetch_below(p[2] + c, s->x), prefetch_below(p[3] + c, s->x);
                d[i][0] = a - e, d[i][1] = b + e, d[i][2] = e - b, d[i][3] = b - f;
            }
            UNROLL for (int j = 0; j < 4; j++) {
                T *to = planes + j * plane + c;
                AT(to) = d[0][j] - d[2][j], AT(to + 4 * plane) = d[1][j] + d[2][j];
                AT(to + 8 * plane) = d[2][j] - d[1][j], AT(to + 12 * plane) = d[1][j] - d[3][j];
            }
        }
    }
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

/* One task for each panel. The kernel may have any strides. */
KERNEL(transform_kernel) {
    const Layout *s = (const Layout *)args;
    const i64 *strides = s->kernel_strides, plane = weight_plane(s);
    for (i64 c = 0; c < s->x.channels; c++)
        for (int v = 0; v < s->panel_width / LANES; v++) {
            const T *from = (const T *)operands[0] + c * strides[2] + filter_at(s, task, v);
            T *to = (T *)operands[1] + task * 16 * plane + c * s->panel_width + v * LANES;
            Vector g[3][4];
            UNROLL for (int i = 0; i < 3; i++, from += strides[0]) {
                const Vector a = AT(from), b = AT(from + strides[1]), e = AT(from + 2 * strides[1]);
                g[i][0] = a, g[i][1] = (a + e + b) / 2, g[i][2] = (a + e - b) / 2, g[i][3] = e;
            }
            UNROLL for (int j = 0; j < 4; j++, to += plane) {
                AT(to) = g[0][j], AT(to + 4 * plane) = (g[0][j] + g[2][j] + g[1][j]) / 2;
                AT(to + 8 * plane) = (g[0][j] + g[2][j] - g[1][j]) / 2, AT(to + 12 * plane) = g[2][j];
            }
        }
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

KERNEL(convolve) {
    const Layout *s = (const Layout *)args;
    const i64 channels = s->x.channels, width = s->panel_width;
    const i64 wide = tile_plane(s, channels), narrow = tile_plane(s, width);
    T *outputs = scratch, *inputs = outputs + 16 * narrow;
    const i64 end = least((task + 1) * s->per_task, s->tiles);
    for (i64 first = task * s->per_task; first < end; first += s->per_block) {
        const i64 count = least(s->per_block, end - first);
        transform_inputs(s, (T *)operands[0], first, count, inputs);
        const T *weights = (const T *)operands[1];
        for (i64 panel = 0; panel < s->panels; panel++) {
            for (int i = 0; i < 16; i++, weights += weight_plane(s)) {
                const Product p = {inputs + i * wide, weights, outputs + i * narrow,
                                   channels, 1, channels, width};
                multiply(&p, count, vectors_in(s, panel));
            }
            restore_outputs(s, (T *)operands[2], first, count, panel, outputs);
        }
    }
    return 0;
}

/* The transpose of `restore_outputs`. */
OUT_OF_LINE void transform_gradients(const Layout *s, T *dy, i64 first, i64 count, i64 panel, T *planes) {
    const i64 plane = tile_plane(s, s->panel_width), vectors = vectors_in(s, panel);
    for (Corner at = corner_of(s, first); count--; advance(s, &at), planes += s->panel_width) {
        T *pixels[4];
        find_pixels(pixels, 2, dy, s->y, at, (T *)zeros);
        for (int v = 0; v < vectors; v++) {
            Vector m[2][4];
            const i64 filter = filter_at(s, panel, v);
            UNROLL for (int i = 0; i < 4; i++) prefetch_below(pixels[i] + filter, s->y);
            UNROLL for (int i = 0; i < 2; i++) {
                const Vector a = AT(pixels[2 * i] + filter), b = AT(pixels[2 * i + 1] + filter);
                m[i][0] = a, m[i][1] = a + b, m[i][2] = a - b, m[i][3] = -b;
            }
            UNROLL for (int j = 0; j < 4; j++) {
                T *to = planes + j * plane + v * LANES;
                AT(to) = m[0][j], AT(to + 4 * plane) = m[0][j] + m[1][j];
                AT(to + 8 * plane) = m[0][j] - m[1][j], AT(to + 12 * plane) = -m[1][j];
            }
        }
    }
}

/* A task takes some tiles and some panels. Each run of tiles writes a partial sum of its own. */
KERNEL(correlate) {
    const Layout *s = (const Layout *)args;
    const i64 channels = s->x.channels, width = s->panel_width;
    const i64 wide = tile_plane(s, channels), narrow = tile_plane(s, width);
    const i64 groups = (s->panels - 1) / s->panels_per_task + 1, part = task / groups;
    const i64 first_panel = task % groups * s->panels_per_task;
    T *gradients = scratch, *inputs = gradients + 16 * narrow;
    const i64 start = part * s->per_task, end = least(start + s->per_task, s->tiles);
    for (i64 first = start; first < end; first += s->per_block) {
        const i64 count = least(s->per_block, end - first);
        transform_inputs(s, (T *)operands[0], first, count, inputs);
        T *sums = (T *)operands[2] + (part * s->panels + first_panel) * 16 * weight_plane(s);
        for (i64 panel = first_panel; panel < least(first_panel + s->panels_per_task, s->panels); panel++) {
            transform_gradients(s, (T *)operands[1], first, count, panel, gradients);
            for (int i = 0; i < 16; i++, sums += weight_plane(s)) {
                const Product p = {inputs + i * wide, gradients + i * narrow, sums,
                                   1, channels, count, width, first > start};
                multiply(&p, channels, vectors_in(s, panel));
            }
        }
    }
    return 0;
}

/* The transpose of `transform_kernel`, on the total of the partial sums. */
KERNEL(restore_kernel) {
    const Layout *s = (const Layout *)args;
    const i64 plane = weight_plane(s), tap = s->x.channels * s->y.channels;
    const i64 parts = (s->tiles - 1) / s->per_task + 1;
    for (i64 c = task * ROWS; c < least((task + 1) * ROWS, s->x.channels); c++)
        for (i64 panel = 0; panel < s->panels; panel++)
            for (int v = 0; v < vectors_in(s, panel); v++) {
                const T *from = (const T *)operands[0] + panel * 16 * plane + c * s->panel_width + v * LANES;
                T *to = (T *)operands[1] + c * s->y.channels + filter_at(s, panel, v);
                Vector g[4][3];
                for (int i = 0; i < 4; i++, from += 4 * plane) {
                    Vector u[4] = {0};
                    for (i64 part = 0; part < parts; part++)
                        UNROLL for (int j = 0; j < 4; j++) u[j] += AT(from + (part * s->panels * 16 + j) * plane);
                    g[i][0] = u[0] + (u[1] + u[2]) / 2, g[i][1] = (u[1] - u[2]) / 2, g[i][2] = (u[1] + u[2]) / 2 + u[3];
                }
                for (int j = 0; j < 3; j++, to += tap) {
                    AT(to) = g[0][j] + (g[1][j] + g[2][j]) / 2, AT(to + 3 * tap) = (g[1][j] - g[2][j]) / 2;
                    AT(to + 6 * tap) = (g[1][j] + g[2][j]) / 2 + g[3][j];
                }
            }
    return 0;
}
