/* A product and the depthwise convolution that reads it. The image between them is never stored.

   A task takes each of its panels of channels down a band of an image, in steps of a few rows. Each
   step multiplies the lines that it lacks into the thread's scratch, inside a border of zeros. */
#include "panels.h"
#include "products.h"

/* The operands after A and B. The depthwise convolution's epilogue follows the product's. */
enum { WEIGHTS = B + 1, RESULT, CONTRACT_PANEL, PRODUCT_EPILOGUE };

typedef struct { i64 a[MAX_STEP_PIXELS + TILE_ROWS], c[MAX_STEP_PIXELS + TILE_ROWS]; } PixelOffsets;
typedef struct {
    T weights[MAX_CHAINED_TAPS * TILE_COLUMNS], between[MAX_BETWEEN];
    i64 depths[MAX_DEPTH_BLOCK], taps[MAX_CHAINED_TAPS];
    PixelOffsets of_product, of_windows;
    i64 first_listed; /* The pixel at which the product's list of a starts. */
} ChainScratch;
_Static_assert(sizeof(ChainScratch) <= SCRATCH_BYTES, "a step must fit a thread's scratch");

/* As a product's tile, with a tap for each depth, and vectors of a in place of its elements. */
INLINE void depthwise_tile(const Block *block, i64 top, const int rows, const int vectors) {
    TileSums sums;
    const T *row[TILE_ROWS];
    const Vector *weights = (const Vector *)block->panel;
    UNROLL for (int i = 0; i < rows; i++) {
        row[i] = block->a + block->a_rows[top + i];
        __asm__("" : "+r"(row[i])); /* Keeps GCC from redoing that sum at every tap. */
    }
    EACH_LINE(__builtin_prefetch(block->c + line, 1));
    EACH_SUM sums[i][v] = (Vector){0};
    for (const i64 *k = block->a_depths, *end = k + block->depth; k < end; k++, weights += TILE_VECTORS)
        EACH_SUM sums[i][v] += ((const Vector *)(row[i] + *k))[v] * weights[v];
    finish_tile(block, top, sums, rows, vectors);
}
PANEL_FUNCTION(depthwise)

OUT_OF_LINE void list_pixels(i64 *offsets, i64 lines, i64 line_stride, i64 width, i64 stride) {
    for (i64 y = 0; y < lines; y++) count_up(offsets + y * width, width, y * line_stride, stride);
    repeat_last_row(offsets, lines * width, TILE_ROWS);
}

INLINE void pack_taps(T *to, const T *weights, i64 taps, i64 channels, i64 columns) {
    for (i64 k = 0; k < taps; k++, to += TILE_COLUMNS, weights += channels)
        for (i64 j = 0; j < columns; j += LANES) *(Vector *)(to + j) = load_vector(weights + j, least(columns - j, LANES) % LANES);
}

INLINE void clear(T *to, const T *end) {
    for (; to < end; to += LANES) {
        *(Vector *)to = (Vector){0};
        __asm__("" : "+r"(to)); /* Or GCC would call memset for a few vectors. */
    }
}

/* The product's epilogue has 0 for each address of the image between. */
OUT_OF_LINE void finish_line(const ChainArgs *args, Epilogue epilogue, const Block *product, T *line) {
    char *in_scratch[args->epilogue_length];
    for (i64 i = 0; i < args->epilogue_length; i++)
        in_scratch[i] = epilogue[i] ? epilogue[i] : (char *)(line - product->column);
    run_epilogue(in_scratch, 0, product->column, args->width.sources, product->columns);
}

/* Writes the lines from `first` up to `end` of the padded image, at `to`. */
static void make_lines(const ChainArgs *args, char *const *operands, Block *product, i64 image, i64 first, i64 end,
                       T *to, ChainScratch *s) {
    const i64 height = args->height.sources, width = args->width.sources;
    const i64 line = args->line, left = args->width.low * args->pixel, right = left + width * args->pixel;
    const i64 start = greatest(first, 0), lines = least(end, height) - start;
    T *at = to;
    for (i64 y = first; y < end; y++, at += line) {
        if (y >= 0 && y < height) clear(at, at + left), clear(at + right, at + line);
        else clear(at, at + line);
    }
    if (lines <= 0) return;
    const i64 first_pixel = (image * height + start) * width, rows = lines * width;
    if (product->rows != rows) list_pixels(s->of_product.c, lines, line, width, args->pixel);
    if (product->rows != rows || s->first_listed != first_pixel) {
        list_offsets_of_a(&args->row, operands, sizeof(T), s->first_listed = first_pixel, rows, s->of_product.a);
        repeat_last_row(s->of_product.a, rows, TILE_ROWS);
    }
    product->rows = rows, product->c = to + (start - first) * line + left;
    ((PanelFunction *)operands[CONTRACT_PANEL])(product);
    if (has_epilogue(operands + PRODUCT_EPILOGUE) && !product->stages.are_used)
        for (i64 y = 0; y < lines; y++) finish_line(args, operands + PRODUCT_EPILOGUE, product, product->c + y * line);
}

/* The panel of channels at `column`. The blocks keep their lists of pixels from the panel before. */
INLINE void chain_panel(const ChainArgs *args, char *const *operands, ChainScratch *s, Block *product, Block *windows,
                        i64 image, i64 first, i64 column) {
    const DepthwiseSpan height = args->height, width = args->width;
    const i64 channels = args->channels, pixel = args->pixel, line = args->line, taps = windows->depth;
    const i64 end = least(first + args->bands.size, height.pixels), columns = least(TILE_COLUMNS, channels - column);
    const T *weights = (const T *)operands[WEIGHTS] + column;
    for (i64 k = 0; k < taps; k++) /* They arrive during the first product. */
        for (i64 j = 0; j < columns; j += LINE_ELEMENTS) __builtin_prefetch(weights + k * channels + j, 0, 2);
    product->panel = (const T *)operands[B] + column / TILE_COLUMNS * args->b_panels.panel;
    product->column = windows->column = column, product->columns = windows->columns = columns;
    /* The first step's tiles fetch the next panel of b between them. */
    const i64 fetched = least(ceil_div(TILE_COLUMNS * sizeof(T) * TILE_ROWS, args->step_rows * width.sources), CACHE_LINE);
    product->fetches = (Fetches){{(const char *)(product->panel + args->b_panels.panel), fetched}, fetched * product->depth};

    for (i64 y = first, kept = 0; y < end; y += args->step_rows) {
        const i64 rows = least(args->step_rows, end - y), top = y * height.stride - height.low;
        const i64 lines = (rows - 1) * height.stride + (height.size - 1) * height.dilation + 1;
        __builtin_memmove(s->between, s->between + args->step_rows * height.stride * line, kept * line * sizeof(T));
        make_lines(args, operands, product, image, top + kept, top + lines, s->between + kept * line, s);
        kept = lines - least(rows * height.stride, lines), product->fetches = (Fetches){{(const char *)product->panel}};

        if (y == first) pack_taps(s->weights, weights, taps, channels, columns);
        if (windows->rows != rows * width.pixels) {
            windows->rows = rows * width.pixels;
            list_pixels(s->of_windows.a, rows, height.stride * line, width.pixels, width.stride * pixel);
            list_pixels(s->of_windows.c, 1, 0, windows->rows, channels);
        }
        const i64 first_pixel = (image * height.pixels + y) * width.pixels;
        windows->offset = first_pixel * channels + column, windows->c = (T *)operands[RESULT] + windows->offset;
        depthwise_panel(windows);
        if (!windows->stages.are_used)
            run_epilogue(operands + PRODUCT_EPILOGUE + args->epilogue_length, first_pixel, column, windows->rows, columns);
    }
}

KERNEL(chain, ChainArgs) {
    const DepthwiseSpan height = args->height, width = args->width;
    const i64 first_column = take_piece(args->column_blocks.pieces, &task) * args->column_blocks.size;
    const i64 first = take_piece(args->bands.pieces, &task) * args->bands.size, image = task;

    ChainScratch *s = scratch;
    operands = skip_pieces(&args->row, operands);
    for (i64 y = 0, *tap = s->taps; y < height.size; y++)
        for (i64 x = 0; x < width.size; x++) *tap++ = y * height.dilation * args->line + x * width.dilation * args->pixel;
    list_offsets(&args->depth, A, 0, args->depth.size, s->depths);
    s->first_listed = -1;

    Block product = {.a = (const T *)operands[A], .a_rows = s->of_product.a, .a_depths = s->depths, .depth = args->depth.size,
                     .b_stride = args->b_panels.depth, .own_stride = args->b_panels.panel, .c_rows = s->of_product.c,
                     .stages = stages_of(operands + PRODUCT_EPILOGUE)};
    Block windows = {.a = s->between, .a_rows = s->of_windows.a, .a_depths = s->taps, .depth = height.size * width.size,
                     .panel = s->weights, .c_rows = s->of_windows.c,
                     .stages = stages_of(operands + PRODUCT_EPILOGUE + args->epilogue_length)};
    for (i64 column = first_column; column < least(first_column + args->column_blocks.size, args->channels); column += TILE_COLUMNS)
        chain_panel(args, operands, s, &product, &windows, image, first, column);
    return 0;
}
