/* A convolution's gradients, with no product for a zero in the output's gradient.

   The input is padded, so a pixel's window is some runs of elements that lie side by side. The kernel
   and its gradient lie as (filter, run, element). Both kernels list the nonzeros of a patch of pixels
   and filters, and then add up each list's terms for one strip of a run after another. */
#include "halves.h"
#include "microkernel.h"
#include "nonzeros.h"
#include "products.h"

#define PIXELS_AHEAD 8
#define TERM_COLUMNS (MAX_TILE_VECTORS * LANES)

/* `factor` times the strip at that offset. */
typedef struct { i64 offset; T factor; } Term;

typedef struct {
    i64 first_pixel, pixels, first_filter, filters;
    i64 windows[PATCH_PIXELS]; /* Where each pixel's starts in the input. */
    Term terms[PATCH_PIXELS * PATCH_FILTERS + PATCH_FILTERS], *starts[PATCH_PIXELS + 1], *ends[PATCH_FILTERS];
} Patch;
_Static_assert(sizeof(Patch) <= SCRATCH_BYTES, "a patch must fit a thread's scratch");

INLINE void add_vectors_of_terms(T *to, const T *from, const Term *term, const Term *end, const int vectors, i64 tail) {
    TileSums sums;
    const int last = vectors - 1;
    UNROLL for (int v = 0; v < vectors; v++) sums[0][v] = (Vector){0};
    for (; term < end; term++) {
        const T *row = from + term->offset;
        __asm__("" : "+r"(row)); /* An indexed address costs Intel's CPUs a second operation. */
        UNROLL for (int v = 0; v < last; v++) sums[0][v] += term->factor * ((const Vector *)row)[v];
        sums[0][last] += term->factor * load_vector(row + last * LANES, tail);
    }
    store_tile(sums, 1, vectors, 1, tail, to, strided(0), 1);
}

OUT_OF_LINE void add_strip_of_terms(T *to, const T *from, const Term *first, const Term *end, i64 columns) {
#define IF_VECTORS(n) case n: return add_vectors_of_terms(to, from, first, end, n, columns % LANES);
    switch (ceil_div(columns, LANES)) {
        IF_VECTORS(1) IF_VECTORS(2) IF_VECTORS(3) IF_VECTORS(4) IF_VECTORS(5) IF_VECTORS(6)
        IF_VECTORS(7) IF_VECTORS(8) IF_VECTORS(9) IF_VECTORS(10) IF_VECTORS(11) IF_VECTORS(12)
    }
}

INLINE i64 kernel_length(const SparseConvArgs *args) { return args->runs.size * args->run; }

INLINE void start_patch(const SparseConvArgs *args, Patch *patch, i64 pixel, i64 filter) {
    patch->first_pixel = pixel, patch->pixels = least(PATCH_PIXELS, args->pixels.size - pixel);
    patch->first_filter = filter, patch->filters = least(PATCH_FILTERS, args->filters - filter);
    list_offsets(&args->pixels, A, pixel, patch->pixels, patch->windows);
}

/* Reads one pixel of a patch as floats, and returns which are not zero. */
INLINE Bits read_pixel(const SparseConvArgs *args, const Patch *patch, const char *grad, i64 i, T *to) {
    const i64 first = (patch->first_pixel + i) * args->filters + patch->first_filter, size = args->format == PLAIN ? sizeof(T) : 2;
    Bits nonzeros = 0;
    for (i64 f = 0; f < patch->filters; f += LANES) {
        __builtin_prefetch(grad + (first + PIXELS_AHEAD * args->filters + f) * size);
        nonzeros |= nonzero_lanes(*(Vector *)(to + f) = load_up_to(grad, first + f, patch->filters - f, args->format)) << f;
    }
    return nonzeros;
}

/* Runs a statement for each nonzero `factor` of the patch's pixel `i`, with its filter `f`. */
#define EACH_NONZERO(i, f, factor, ...) do {                                                  \
    T values[PATCH_FILTERS];                                                                  \
    for (Bits left = read_pixel(args, patch, grad, i, values); left; left &= left - 1) {      \
        const i64 f = lowest_bit(left);                                                       \
        const T factor = values[f];                                                           \
        __VA_ARGS__;                                                                          \
    }                                                                                         \
} while (0)

/* A part of a run: where it lies in a window and in a filter. */
typedef struct { i64 in_window, in_filter, columns; } RunStrip;

INLINE i64 strip_count(const SparseConvArgs *args) { return args->runs.size * ceil_div(args->run, TERM_COLUMNS); }

INLINE RunStrip run_strip(const SparseConvArgs *args, i64 strip) {
    const i64 strips = ceil_div(args->run, TERM_COLUMNS), width = ceil_div(args->run, strips * LANES) * LANES;
    const i64 first = take_piece(strips, &strip) * width;
    i64 run;
    list_offsets(&args->runs, A, strip, 1, &run);
    return (RunStrip){run + first, strip * args->run + first, least(width, args->run - first)};
}

/* Adds a patch's terms to the elements from `start` up to `end` of the input's gradient. */
OUT_OF_LINE void add_to_input(const SparseConvArgs *args, Patch *patch, const char *grad, const T *kernel, T *dx, i64 start, i64 end) {
    const i64 length = kernel_length(args);
    Term *term = patch->starts[0] = patch->terms;
    for (i64 i = 0; i < patch->pixels; patch->starts[++i] = term) EACH_NONZERO(i, f, factor, *term++ = (Term){f * length, factor});
    for (i64 s = 0, strips = strip_count(args); s < strips; s++) {
        const RunStrip strip = run_strip(args, s);
        const T *weights = kernel + patch->first_filter * length + strip.in_filter;
        for (i64 i = 0; i < patch->pixels; i++) {
            if (patch->starts[i] == patch->starts[i + 1]) continue;
            const i64 at = patch->windows[i] + strip.in_window, first = at < start ? start : at;
            const i64 columns = least(at + strip.columns, end) - first;
            if (columns > 0) add_strip_of_terms(dx + first, weights + (first - at), patch->starts[i], patch->starts[i + 1], columns);
        }
    }
}

/* The first pixel of the first patch that has a window at `offset` or beyond. */
INLINE i64 first_patch_from(const SparseConvArgs *args, i64 offset) {
    i64 low = 0, window;
    for (i64 high = ceil_div(args->pixels.size, PATCH_PIXELS); low < high;) {
        const i64 middle = (low + high) / 2;
        list_offsets(&args->pixels, A, least((middle + 1) * PATCH_PIXELS, args->pixels.size) - 1, 1, &window);
        if (window < offset) low = middle + 1;
        else high = middle;
    }
    return low * PATCH_PIXELS;
}

/* A task has a part of the input. Patches do not depend on the parts, and so neither does any sum. */
KERNEL(sparse_conv_input_grad, SparseConvArgs) {
    const i64 start = task * args->parts.size, end = least(start + args->parts.size, args->input_size);
    const RunStrip last = run_strip(args, strip_count(args) - 1);
    T *dx = (T *)operands[2];
    Patch *patch = scratch;
    __builtin_memset(dx + start, 0, (end - start) * sizeof(T));
    for (i64 pixel = first_patch_from(args, start - last.in_window - last.columns + 1); pixel < args->pixels.size; pixel += PATCH_PIXELS)
        for (i64 filter = 0; filter < args->filters; filter += PATCH_FILTERS) {
            start_patch(args, patch, pixel, filter);
            if (patch->windows[0] >= end) return 0;
            add_to_input(args, patch, operands[0], (const T *)operands[1], dx, start, end);
        }
    return 0;
}

OUT_OF_LINE void add_to_kernel(const SparseConvArgs *args, Patch *patch, const char *grad, const T *x, T *dk) {
    /* An odd distance keeps the lists from evicting each other. */
#define TERMS_OF(filter) (patch->terms + (filter) * (PATCH_PIXELS + 1))
    for (i64 f = 0; f < patch->filters; f++) patch->ends[f] = TERMS_OF(f);
    for (i64 i = 0; i < patch->pixels; i++) EACH_NONZERO(i, f, factor, *patch->ends[f]++ = (Term){patch->windows[i], factor});
    for (i64 s = 0, strips = strip_count(args); s < strips; s++) {
        const RunStrip strip = run_strip(args, s);
        for (i64 f = 0; f < patch->filters; f++)
            if (patch->ends[f] > TERMS_OF(f))
                add_strip_of_terms(dk + f * kernel_length(args) + strip.in_filter, x + strip.in_window, TERMS_OF(f), patch->ends[f], strip.columns);
    }
}

/* A task has a patch's filters, and its own sums for a part of the pixels. */
KERNEL(sparse_conv_kernel_grad, SparseConvArgs) {
    const i64 filter = take_piece(ceil_div(args->filters, PATCH_FILTERS), &task) * PATCH_FILTERS, part = task;
    T *dk = (T *)operands[2] + (part * args->filters + filter) * kernel_length(args);
    __builtin_memset(dk, 0, least(PATCH_FILTERS, args->filters - filter) * kernel_length(args) * sizeof(T));
    for (i64 pixel = part * args->parts.size; pixel < least((part + 1) * args->parts.size, args->pixels.size); pixel += PATCH_PIXELS) {
        start_patch(args, scratch, pixel, filter);
        add_to_kernel(args, scratch, operands[1], (const T *)operands[0], dk);
    }
    return 0;
}
