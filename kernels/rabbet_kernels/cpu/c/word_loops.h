/* The inner loops of one row times 4-bit weights, which are bound by arithmetic and not by memory.

   They load a *chunk* of LANES words with eight codes each, and take one field of all words at a
   time. So a chunk's vector f has the positions 8 * lane + f, and all that meets the codes is first
   put in that order. A field needs no shift: one mask covers the other fields with ones, and sets
   the exponent that gives its last place a value of 1. */
#pragma once
#include "decoding.h"
#include "line_loops.h"
#include "squares.h"

#define CHUNK (8 * LANES)
#define LOAD_AGAIN __asm__("" ::: "memory") /* Or GCC keeps each bias, and runs out of registers. */

OUT_OF_LINE void to_field_order(Vector *x, i64 length) {
    for (i64 i = 0; i * CHUNK < length; i++) riffle(x + 8 * i, 8, __builtin_ctz(LANES));
}

INLINE void from_field_order(Vector *x, i64 length) {
    for (i64 i = 0; i * CHUNK < length; i++) riffle(x + 8 * i, 8, 3);
}

/* The four fields of a word's low or high half, without a sign. */
INLINE uint32_v half_words(uint32_v words, const int half, uint32_v signs) {
    return half ? (words ^ signs) >> 16 : (words ^ signs) & 0xffff;
}

INLINE uint32_v signs_of(const Decoding *decoding) { return constant(uint32, decoding->is_signed ? 0x88888888 : 0); }
#define FIELD_MASK(f) ((150 - 4 * (f)) << 23 | (0xffff ^ 15 << 4 * (f)))
INLINE Vector field_of(uint32_v halves, const int f) { return (Vector)(halves | FIELD_MASK(f)); }
/* What a field is if its code stands for a weight of 0. */
INLINE Vector field_bias(Vector code, const int f) { return code + field_of(constant(uint32, 0), f); }

/* The scale is a half, so the product is exact. Next to `shift` times itself, floats are spaced as
   halves are next to it, and so the adder rounds it to one. */
INLINE Vector scaled_to_half(Vector integers, Vector scales, Vector shift) {
    const Vector exact = integers * scales;
    return exact * shift + exact - exact * shift;
}

INLINE Vector shift_for(const Decoding *decoding) { return constant(float32, decoding->rounding == BFLOAT16 ? 0x1p16f : 0x1p13f); }

/* `tail` counts the words of a last chunk that is not whole. */
INLINE uint32_v load_chunk(const char *line, i64 chunk, i64 tail) {
    return (uint32_v)load_vector((const float *)line + chunk * LANES, tail);
}

/* These loops need less than one stream can bring, and so take neighbouring lines. That leaves fewer
   runs to start, which each wait for memory. */
typedef struct { i64 distance, per_chunk, per_stream; } NextLines; /* In bytes. */

INLINE NextLines next_lines_of(const Stretch *stretch) {
    const i64 steps = ceil_div(2 * FETCHED_AHEAD, STREAMS * stretch->length / 2), distance = steps * STREAMS * stretch->line_bytes;
    const int is_one_run = stretch->length == 2 * stretch->line_bytes;
    return is_one_run ? (NextLines){distance, STREAMS * VECTOR_BYTES, VECTOR_BYTES} : (NextLines){distance, VECTOR_BYTES, stretch->line_bytes};
}

INLINE void fetch_next_lines(const StreamLines lines, i64 chunk, NextLines next) {
    UNROLL for (int s = 0; s < STREAMS; s++) __builtin_prefetch(lines[0] + next.distance + chunk * next.per_chunk + s * next.per_stream);
}

/* Up to a vector of the words from `first` on, of `count`. */
INLINE Vector load_words_left(const void *p, i64 first, i64 count) {
    return first < count ? load_vector((const float *)p + first, count - first < LANES ? count - first : 0) : (Vector){0};
}

/* In field order, for groups that lie across the lines or none. It fetches the next group's zeros. */
OUT_OF_LINE void load_field_biases(const Stretch *stretch, Decoder *decoder, i64 group) {
    const Decoding *d = stretch->decoding;
    const char *zeros = zeros_at(stretch, group, stretch->start);
    const i64 words = d->groups ? stretch->length / 4 : 0, next = d->zeros_down;
    const uint32_v flips = decoder->of_zeros.flips;
    const float excess = decoder->of_zeros.offset - (decoder->fields.offset - 0x1p23f);
    for (i64 chunk = 0, chunks = ceil_div(stretch->length, CHUNK); chunk < chunks; chunk++) {
        __builtin_prefetch(zeros + chunk * CHUNK + next);
        Vector x[2] = {load_words_left(zeros, 2 * chunk * LANES, words), load_words_left(zeros, (2 * chunk + 1) * LANES, words)};
        riffle(x, 2, __builtin_ctz(LANES));
        UNROLL for (int f = 0; f < 8; f++)
            decoder->biases[8 * chunk + f] = field_bias((Vector)((uint32_v)x[f / 4] >> f % 4 * 8 & 255 ^ flips) - excess, f % 4);
    }
}

INLINE void add_chunk(const int is_rounded, const StreamLines lines, i64 chunk, i64 tail, const Decoder *decoder,
                      uint32_v signs, Vector shift, const T *a, Vector *sums) {
    UNROLL for (int half = 0; half < 2; half++) {
        uint32_v halves[STREAMS];
        UNROLL for (int s = 0; s < STREAMS; s++) halves[s] = half_words(load_chunk(lines[s], chunk, tail), half, signs);
        UNROLL for (int f = 0; f < 4; f++) {
            const i64 v = 8 * chunk + 4 * half + f;
            const Vector bias = in_register(decoder->biases[v]);
            Vector sum = sums[v];
            UNROLL for (int s = 0; s < STREAMS; s++) {
                const Vector integers = field_of(halves[s], f) - bias;
                sum += a[s] * (is_rounded ? scaled_to_half(integers, decoder->scales[v], shift) : integers);
            }
            sums[v] = sum;
        }
    }
}

/* Adds multiples of the listed lines to sums in field order. It fetches the `scales` meanwhile. */
INLINE void add_words(const int is_rounded, const Piece *piece, const Decoder *decoder, const i64 *listed, i64 count,
                      const char *scales, Vector *sums) {
    const Stretch stretch = piece->stretch; /* A copy, which no store to the sums can change. */
    const i64 chunks = stretch.length / CHUNK, tail = stretch.length % CHUNK / 8;
    const NextLines next = next_lines_of(&stretch);
    const i64 a_stride = piece->args->a_depth_stride, fetched = ceil_div(stretch.length * sizeof(float), ceil_div(count, STREAMS) * CACHE_LINE);
    const float *divisors = stretch.decoding->divisors == ACROSS ? stretch.divisors : 0;
    const uint32_v signs = signs_of(stretch.decoding);
    const Vector shift = shift_for(stretch.decoding);
    for (i64 first = 0; first < count; first += STREAMS) {
        for (i64 i = 0; scales && i < fetched; i++, scales += CACHE_LINE) __builtin_prefetch(scales, 0, 2);
        StreamLines lines;
        float a[STREAMS];
        UNROLL for (int s = 0; s < STREAMS; s++) {
            lines[s] = (const char *)no_line, a[s] = 0;
            if (first + s >= count) continue;
            const i64 line = listed[first + s];
            lines[s] = codes_of(&stretch, line, 4), a[s] = ((const float *)stretch.a)[line * a_stride];
            if (divisors) a[s] /= divisors[line];
        }
        for (i64 chunk = 0; chunk < chunks; chunk++) {
            fetch_next_lines(lines, chunk, next);
            add_chunk(is_rounded, lines, chunk, 0, decoder, signs, shift, a, sums);
        }
        if (!tail) continue;
        fetch_next_lines(lines, chunks, next);
        add_chunk(is_rounded, lines, chunks, tail, decoder, signs, shift, a, sums);
    }
}

INLINE void dot_chunk(const int is_rounded, const StreamLines lines, i64 chunk, i64 tail, const Vector *const *biases,
                      const Vector *scales, uint32_v signs, Vector shift, const Vector *a, Vector *sums) {
    UNROLL for (int half = 0; half < 2; half++) {
        uint32_v halves[STREAMS];
        UNROLL for (int s = 0; s < STREAMS; s++) halves[s] = half_words(load_chunk(lines[s], chunk, tail), half, signs);
        UNROLL for (int f = 0; f < 4; f++) {
            const Vector factors = in_register(a[8 * chunk + 4 * half + f]);
            UNROLL for (int s = 0; s < STREAMS; s++) {
                const Vector integers = field_of(halves[s], f) - biases[s][f];
                sums[s] += factors * (is_rounded ? scaled_to_half(integers, scales[s], shift) : integers);
            }
        }
        LOAD_AGAIN;
    }
}

/* For one row, and runs of groups that each start a chunk. `a` is room for the row. */
INLINE void dot_words(const int is_rounded, const Piece *piece, const Decoder *decoder, Vector *a) {
    const Stretch *stretch = &piece->stretch;
    const Decoding *d = stretch->decoding;
    const uint32_v signs = signs_of(d);
    const Vector shift = shift_for(d);
    const i64 length = stretch->length;
    const NextLines next = next_lines_of(stretch);
    __builtin_memset(a, 0, ceil_div(length, CHUNK) * CHUNK * sizeof(float));
    to_field_order(__builtin_memcpy(a, (const float *)stretch->a + stretch->start, length * sizeof(float)), length);
    _Alignas(CACHE_LINE) Vector biases_by_zero[256][4]; /* Whole vectors need no instruction of their own. */
    for (int zero = 0; zero < (d->groups ? 256 : 1); zero++) {
        const float code = bias_for(d, decoder, zero) - 0x1p23f;
        UNROLL for (int f = 0; f < 4; f++) biases_by_zero[zero][f] = field_bias(constant(float32, code), f);
    }

    const Run *const runs = decoder->runs, *const end_of_runs = runs + decoder->run_count;
    for (i64 step = 0, steps = steps_of(piece); step < steps; step++) {
        StreamLines lines;
        i64 columns[STREAMS], zeros[STREAMS], factors[STREAMS], chunk = 0;
        UNROLL for (int s = 0; s < STREAMS; s++) {
            columns[s] = piece->first_line + least(step * STREAMS + s, piece->lines - 1);
            lines[s] = codes_of(stretch, columns[s], 4);
            zeros[s] = columns[s] * d->zeros_across, factors[s] = columns[s] * d->scales_across;
        }
        Vector totals[STREAMS] = {0};
        for (const Run *run = runs; run < end_of_runs; run++) {
            const unsigned char *of_zeros = (const unsigned char *)zeros_at(stretch, run->group, 0);
            const char *of_scales = scales_at(stretch, run->group, 0);
            const Vector *biases[STREAMS];
            Vector sums[STREAMS] = {0}, scales[STREAMS];
            UNROLL for (int s = 0; s < STREAMS; s++) {
                biases[s] = biases_by_zero[of_zeros[zeros[s]]];
                if (is_rounded) scales[s] = line_scale(stretch, run->group, columns[s]);
            }
            for (const i64 end = run->end / CHUNK; chunk < end; chunk++) {
                fetch_next_lines(lines, chunk, next);
                dot_chunk(is_rounded, lines, chunk, 0, biases, scales, signs, shift, a, sums);
            }
            if (run->end % CHUNK) {
                fetch_next_lines(lines, chunk, next);
                dot_chunk(is_rounded, lines, chunk, run->end % CHUNK / 8, biases, scales, signs, shift, a, sums);
            }
            UNROLL for (int s = 0; s < STREAMS; s++) totals[s] += (is_rounded ? 1 : *(const float *)(of_scales + factors[s])) * sums[s];
        }
        UNROLL for (int s = 0; s < STREAMS; s++)
            *result_at(piece, 0, columns[s]) = divided(stretch, add_lanes(totals[s]), columns[s]);
    }
}
