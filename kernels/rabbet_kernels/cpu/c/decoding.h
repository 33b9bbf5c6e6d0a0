/* The scales, zeros and divisors of a stretch of narrow weights, which ir/narrow.py defines. Groups
   and divisors lie either ALONG the lines, or ACROSS them, so that a whole line has the same. */
#pragma once
#include "codes.h"
#include "stretches.h"

typedef struct { i64 first, end, group; } Run;

typedef struct {
    Fields fields, of_zeros;
    i64 run_count, group; /* The group whose biases and scales are loaded, if groups lie across. */
    _Alignas(CACHE_LINE) Vector biases[MAX_LENGTH / LANES + 1], scales[MAX_LENGTH / LANES + 1];
    Run runs[MAX_LENGTH];
} Decoder;

INLINE Vector rounded_to(const int format, Vector x) {
    return format == BFLOAT16 ? round_to(bfloat16, x) : format == FLOAT16 ? round_to(float16, x) : x;
}

INLINE const char *scales_at(const Stretch *stretch, i64 group, i64 position) {
    const Decoding *d = stretch->decoding;
    return stretch->scales + group * d->scales_down + position * d->scales_across;
}

INLINE const char *zeros_at(const Stretch *stretch, i64 group, i64 position) {
    const Decoding *d = stretch->decoding;
    return stretch->zeros + group * d->zeros_down + position * d->zeros_across;
}

/* These are for a line whose groups lie along it. */
INLINE unsigned char line_zero(const Stretch *stretch, i64 group, i64 line) {
    return *zeros_at(stretch, group, line);
}

INLINE float bias_for(const Decoding *d, const Decoder *decoder, unsigned char zero) {
    return decoder->fields.offset + (d->is_signed ? (signed char)zero : zero);
}

INLINE Vector line_bias(const Stretch *stretch, const Decoder *decoder, i64 group, i64 line) {
    return constant(float32, bias_for(stretch->decoding, decoder, line_zero(stretch, group, line)));
}

INLINE float float_scale(const Stretch *stretch, i64 group, i64 line) {
    return *(const float *)scales_at(stretch, group, line);
}

INLINE float divided(const Stretch *stretch, float sum, i64 line) {
    return stretch->decoding->divisors ? sum / stretch->divisors[line] : sum;
}

INLINE Vector line_scale(const Stretch *stretch, i64 group, i64 line) {
    const Decoding *d = stretch->decoding;
    const void *p = scales_at(stretch, group, line);
    if (d->scale_format == PLAIN) return rounded_to(d->rounding, splat_float32(p));
    return d->scale_format == BFLOAT16 ? splat_bfloat16(p) : splat_float16(p);
}

OUT_OF_LINE void start_decoder(const Stretch *stretch, Decoder *decoder) {
    const Decoding *d = stretch->decoding;
    decoder->fields = fields_of(least(d->bits, 8), d->is_signed), decoder->of_zeros = fields_of(8, d->is_signed);
    decoder->group = -1, decoder->run_count = 0;
    if (!d->groups && is_integer(d->format))
        for (i64 v = 0; v * LANES < stretch->length; v++) decoder->biases[v] = line_bias(stretch, decoder, 0, 0);
    if (d->groups != ALONG) decoder->runs[decoder->run_count++] = (Run){0, stretch->length};
    else
        for (i64 first = 0, end = 0, length = stretch->length; first < length; first = end) {
            const i64 *groups = stretch->groups + stretch->start;
            while (end < length && groups[end] == groups[first]) end++;
            decoder->runs[decoder->run_count++] = (Run){first, end, groups[first]};
        }
}

/* `length` codes as floats, each less its bias. */
INLINE void decode_format(const int format, const char *codes, i64 length, i64 line_bytes, Fields fields, const Vector *biases, Vector *to) {
    const int bytes = bytes_of(format, LANES);
    const i64 whole = length / LANES;
    for (i64 v = 0; v < whole; v++) {
        if (v * bytes % CACHE_LINE == 0) __builtin_prefetch(codes + v * bytes + line_bytes);
        to[v] = load_weights(format, codes, v, fields, biases + v);
    }
    char tail[VECTOR_BYTES];
    if (length % LANES)
        to[whole] = load_weights(format, copy_tail(tail, codes + whole * bytes, bytes_of(format, length % LANES)), 0, fields, biases + whole);
}

OUT_OF_LINE void decode(int format, const char *codes, i64 length, i64 line_bytes, const Fields *fields, const Vector *biases, Vector *to) {
#define CASE(known) case known: decode_format(known, codes, length, line_bytes, *fields, biases, to); break;
    switch (format) { EACH_FORMAT(CASE) CASE(SHARED) }
#undef CASE
}

enum { ROUND, MULTIPLY, DIVIDE };

INLINE void apply_as(const int rounding, const int op, Vector *x, const float *y, i64 y_stride, i64 length) {
    for (i64 v = 0; v * LANES < length; v++) {
        if (op == ROUND) x[v] = rounded_to(rounding, x[v]);
        if (op == MULTIPLY) x[v] = rounded_to(rounding, x[v] * ((const Vector *)y)[v]);
        if (op == DIVIDE) {
            const i64 tail = least(length - v * LANES, LANES) % LANES;
            x[v] = rounded_to(rounding, x[v] / (y_stride ? load_vector(y + v * LANES, tail) : (Vector)splat_float32(y)));
        }
    }
}

OUT_OF_LINE void apply(int rounding, int op, Vector *x, const void *y, i64 y_stride, i64 length) {
#define CASE(format, known) if (rounding == format && op == known) apply_as(format, known, x, y, y_stride, length);
    CASE(BFLOAT16, ROUND) CASE(BFLOAT16, MULTIPLY) CASE(BFLOAT16, DIVIDE)
    CASE(FLOAT16, ROUND) CASE(FLOAT16, MULTIPLY) CASE(FLOAT16, DIVIDE)
    CASE(PLAIN, MULTIPLY) CASE(PLAIN, DIVIDE)
#undef CASE
}

/* These two are for groups that lie across the lines. They fetch the next group's, which mostly come next. */
OUT_OF_LINE void load_zeros(const Stretch *stretch, Decoder *decoder, i64 group) {
    for (i64 v = 0; v * LANES < stretch->length; v++)
        decoder->biases[v] = constant(float32, decoder->of_zeros.offset - decoder->fields.offset);
    decode(BYTES, zeros_at(stretch, group, stretch->start), stretch->length, stretch->decoding->zeros_down, &decoder->of_zeros,
           decoder->biases, decoder->biases);
}

OUT_OF_LINE void load_scales(const Stretch *stretch, Decoder *decoder, i64 group) {
    const Decoding *d = stretch->decoding;
    decode(d->scale_format, scales_at(stretch, group, stretch->start), stretch->length, d->scales_down, &decoder->fields, 0, decoder->scales);
    if (d->scale_format == PLAIN) apply(d->rounding, ROUND, decoder->scales, 0, 0, stretch->length);
}

INLINE void load_group_of(const Stretch *stretch, Decoder *decoder, i64 line) {
    if (stretch->decoding->groups != ACROSS || decoder->group == stretch->groups[line]) return;
    decoder->group = stretch->groups[line];
    load_zeros(stretch, decoder, decoder->group), load_scales(stretch, decoder, decoder->group);
}

/* A run's last vector reaches into the next run, which writes over that. */
INLINE void load_runs(const Stretch *stretch, Decoder *decoder, i64 line) {
    for (const Run *run = decoder->runs; run < decoder->runs + decoder->run_count; run++) {
        const Vector bias = line_bias(stretch, decoder, run->group, line), scale = line_scale(stretch, run->group, line);
        for (i64 i = run->first; i < run->end; i += LANES) {
            *(Vector *)((float *)decoder->biases + i) = bias;
            *(Vector *)((float *)decoder->scales + i) = scale;
        }
    }
}

/* The stretch's part of a line, as the very floats that its coding defines. It writes whole vectors. */
OUT_OF_LINE void decode_stretch(const Stretch *stretch, Decoder *decoder, i64 line, Vector *weights) {
    const Decoding *d = stretch->decoding;
    const i64 length = stretch->length, line_bytes = stretch->line_bytes;
    load_group_of(stretch, decoder, line);
    if (d->groups == ALONG) load_runs(stretch, decoder, line);
    i64 stored = line;
    if (d->format == SHARED) {
        stored = line * d->bits / 8;
        decoder->fields.shifts = constant(uint32, line * d->bits % 8);
    }
    const char *codes = stretch->codes + stored * line_bytes + bytes_of(d->format, stretch->start);
    decode(d->format, codes, length, line_bytes, &decoder->fields, decoder->biases, weights);
    if (code_bits(d->format) == 16 && d->format != d->rounding) apply(d->rounding, ROUND, weights, 0, 0, length);
    if (d->groups) apply(d->rounding, MULTIPLY, weights, decoder->scales, 1, length);
    if (d->divisors) apply(d->rounding, DIVIDE, weights, stretch->divisors + (d->divisors == ALONG ? stretch->start : line), d->divisors == ALONG, length);
}
