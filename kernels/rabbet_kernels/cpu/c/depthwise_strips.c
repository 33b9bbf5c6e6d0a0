/* A row of depthwise.c under a window of WIDTH and STRIDE, with at least LANES channels. Neighbours
   share most of their sources, so a strip of pixels loads each of those just once. */

#define STRIP 8
#define TAPS_BEHIND ((WIDTH - 1) / STRIDE) /* Backward, the sources before that of a strip's first tap. */

/* The columns of a strip that lie within their row. */
typedef struct { i64 first, end; } Columns;

typedef struct {
    const T *sources, *upcoming; /* Those that the next row is the first to read. */
    T *pixels, *weights;
    const Place *lines, *end;
    i64 channels;
    Columns real_sources, real_pixels;
} Strip;

/* The pixel of a strip that a tap joins to a source, or a negative number. */
INLINE int pixel_of(int source, int tap, int pass) {
    if (pass != BACKWARD && (source - tap) % STRIDE) return -1;
    const int pixel = pass == BACKWARD ? (source - TAPS_BEHIND) * STRIDE + tap : (source - tap) / STRIDE;
    return pixel < STRIP ? pixel : -1;
}

/* Runs a statement for each real column `i`, which lies at `at`. At most `lost` come before the first. */
#define EACH_COLUMN(i, at, count, real, lost, ...)                                              \
    UNROLL for (int i = 0; i < (count); i++) {                                                  \
        if (__builtin_expect(i >= (real).end, 0)) break;                                        \
        if (i >= (lost) || __builtin_expect(i >= (real).first, 1)) { __VA_ARGS__; }             \
        at += s.channels;                                                                       \
        __asm__("" : "+r"(at)); /* Else GCC keeps a pointer for each column, on the stack. */   \
    }

/* Runs a statement for each real source `x` of a line, with each `tap` and the `pixel` that it leads to. */
#define EACH_PRODUCT(...)                                                                               \
    const T *from = s.sources + line->source + c;                                                       \
    const int count = pass == BACKWARD ? TAPS_BEHIND + STRIP / STRIDE : (STRIP - 1) * STRIDE + WIDTH;   \
    EACH_COLUMN(j, from, count, s.real_sources, WIDTH - 1,                                              \
        const Vector x = *(const Vector *)from;                                                         \
        UNROLL for (int tap = 0; tap < WIDTH; tap++) {                                                  \
            const int pixel = pixel_of(j, tap, pass);                                                   \
            if (pixel >= 0) __VA_ARGS__;                                                                \
        })

#define WEIGHT(tap) (*(Vector *)(s.weights + line->own + c + (tap) * s.channels))

/* The new sources that a strip stands for, if the rows have the stride of the columns. */
INLINE int sources_per_strip(int pass) { return pass == BACKWARD ? STRIP / STRIDE : STRIP * STRIDE * STRIDE; }

/* A strip hops from pixel to pixel, which the CPU's own prefetching does not foresee. */
INLINE void prefetch_share(const T *upcoming, i64 channel, int pass) {
    const char *share = (const char *)(upcoming + channel * sources_per_strip(pass));
    UNROLL for (int i = 0; i < sources_per_strip(pass) * VECTOR_BYTES; i += 64) __builtin_prefetch(share + i, 0, 2);
}

INLINE void strip_to_pixels(const Strip s, const int pass) {
    EACH_VECTOR(c, s.channels) {
        Vector sums[STRIP], weights[WIDTH];
        prefetch_share(s.upcoming, c, pass);
        UNROLL for (int i = 0; i < STRIP; i++) sums[i] = (Vector){0};
        for (const Place *line = s.lines; line < s.end; line++) {
            UNROLL for (int k = 0; k < WIDTH; k++) weights[k] = WEIGHT(k);
            EACH_PRODUCT(sums[pixel] += x * weights[tap]);
        }
        T *to = s.pixels + c;
        EACH_COLUMN(i, to, STRIP, s.real_pixels, pass == BACKWARD ? STRIDE - 1 : 0, *(Vector *)to = sums[i]);
    }
}

INLINE void strip_to_weights(const Strip s, const int pass) {
    typedef int LaneMask __attribute__((vector_size(VECTOR_BYTES)));
    LaneMask lanes;
    UNROLL for (int l = 0; l < VECTOR_BYTES / 4; l++) lanes[l] = 4 * l / sizeof(T);
    EACH_VECTOR(c, s.channels) {
        const LaneMask own = lanes >= (int)(next - c); /* A last vector overlaps the one before it. */
        const T *at = s.pixels + c;
        Vector pixels[STRIP], sums[WIDTH];
        prefetch_share(s.upcoming, c, pass);
        UNROLL for (int i = 0; i < STRIP; i++) pixels[i] = (Vector){0};
        EACH_COLUMN(i, at, STRIP, s.real_pixels, 0, pixels[i] = *(const Vector *)at);
        for (const Place *line = s.lines; line < s.end; line++) {
            UNROLL for (int k = 0; k < WIDTH; k++) sums[k] = (Vector){0};
            EACH_PRODUCT(if (__builtin_expect(pixel < s.real_pixels.end, 1)) sums[tap] += x * pixels[pixel]);
            UNROLL for (int k = 0; k < WIDTH; k++) WEIGHT(k) += (Vector)((LaneMask)sums[k] & own);
        }
    }
}

INLINE void sum_strips(const DepthwiseArgs *g, Row *row, const int pass) {
    const DepthwiseSpan width = g->width;
    const i64 channels = g->channels;
    const T *upcoming = row->sources + width.sources * channels;
    if (row->lines < row->end) upcoming += (pass == BACKWARD ? row->lines : row->end - 1)->source;
    /* Backward, a strip starts at a pixel that the first tap reaches. */
    for (i64 pixel = pass == BACKWARD ? -(width.low % STRIDE) : 0; pixel < width.pixels; pixel += STRIP) {
        const i64 source = pass == BACKWARD ? (pixel + width.low) / STRIDE - TAPS_BEHIND : pixel * STRIDE - width.low;
        const Strip s = {row->sources + source * channels, upcoming, row->pixels + pixel * channels, row->weights,
                         row->lines, row->end, channels, {-source, width.sources - source}, {-pixel, width.pixels - pixel}};
        if (pass == TO_WEIGHTS) strip_to_weights(s, pass), count_addition(g, row);
        else strip_to_pixels(s, pass);
        upcoming += sources_per_strip(pass) * channels;
    }
}

static __attribute__((noinline)) void sum_row(const DepthwiseArgs *g, Row *row, int pass) {
    if (pass == FORWARD) sum_strips(g, row, FORWARD);
    else if (pass == BACKWARD) sum_strips(g, row, BACKWARD);
    else sum_strips(g, row, TO_WEIGHTS);
}
