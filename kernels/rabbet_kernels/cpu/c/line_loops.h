/* The inner loops of a few rows times a matrix, on a line from each stream. Each is compiled for a
   `format`, and apart for a single row. */
#pragma once
#include "codes.h"
#include "few_rows.h"

typedef struct { i64 length; Lead ahead; Fields fields; } Reading;

INLINE Reading reading_of(const int format, const Stretch *stretch, Fields fields) {
    return (Reading){stretch->length, lead_for(bytes_of(format, stretch->length), stretch->line_bytes), fields};
}

static const T no_line[MAX_LENGTH]; /* Zeros, for a stream that has run out. */

INLINE void fetch_for_vector(const int format, const StreamLines lines, i64 v, const Reading *reading) {
    const int bytes = bytes_of(format, LANES);
    if (2 * bytes >= CACHE_LINE || v % (CACHE_LINE / bytes) == 0) fetch_ahead(lines, v * bytes, reading->ahead);
}

INLINE void add_vector(const int format, const StreamLines lines, i64 v, Fields fields, const Vector *bias,
                       const T a[][STREAMS], const i64 rows, Vector *sums) {
    Vector weights[STREAMS];
    UNROLL for (int s = 0; s < STREAMS; s++) weights[s] = load_weights(format, lines[s], v, fields, bias);
    for (i64 i = 0; i < rows; i++) {
        Vector sum = sums[i];
        UNROLL for (int s = 0; s < STREAMS; s++) sum += a[i][s] * weights[s];
        sums[i] = sum;
    }
}

/* Adds multiples of the lines to sums[vector][row]. */
INLINE void add_lines(const int format, const StreamLines lines, const Reading *reading, const Vector *biases,
                      const T a[][STREAMS], const i64 rows, Vector *sums) {
    const i64 whole = reading->length / LANES;
    for (i64 v = 0; v < whole; v++) {
        fetch_for_vector(format, lines, v, reading);
        add_vector(format, lines, v, reading->fields, biases + v, a, rows, sums + v * rows);
    }
    if (reading->length % LANES) {
        Tails tails;
        copy_tails(&tails, lines, bytes_of(format, whole * LANES), bytes_of(format, reading->length));
        add_vector(format, tails.lines, 0, reading->fields, biases + whole, a, rows, sums + whole * rows);
    }
}

INLINE void store_line_sums(const Piece *piece, const Vector *sums, const T *divisors) {
    const i64 rows = piece->args->rows, whole = piece->columns / LANES, tail = piece->columns % LANES;
    for (i64 i = 0; i < rows; i++) {
        T *to = piece->c + i * piece->args->columns;
        const Vector *sum = sums + i;
        for (i64 v = 0; v < whole; v++, sum += rows) ((Vector *)to)[v] = divisors ? *sum / ((const Vector *)divisors)[v] : *sum;
        if (tail) store_vector(to + whole * LANES, tail, divisors ? *sum / load_vector(divisors + whole * LANES, tail) : *sum);
    }
}

INLINE void dot_vector(const int format, const StreamLines lines, i64 v, Fields fields, const Vector *biases,
                       const T *a, i64 a_stride, i64 tail, const int rows, Vector sums[][STREAMS]) {
    Vector factors[2];
    UNROLL for (int i = 0; i < rows; i++) factors[i] = load_vector(a + i * a_stride, tail);
    UNROLL for (int s = 0; s < STREAMS; s++) {
        const Vector weights = load_weights(format, lines[s], v, fields, biases + s);
        UNROLL for (int i = 0; i < rows; i++) sums[i][s] += factors[i] * weights;
    }
}

/* Adds to sums[row][stream] the products of one or two rows with the lines, from `first` to `end`.
   Those are multiples of LANES, except at the end of a line. */
INLINE void dot_lines(const int format, const StreamLines lines, const Reading *reading, const Vector *biases, i64 first,
                      i64 end, const T *a, i64 a_stride, const int rows, Vector sums[][STREAMS]) {
    i64 v = first / LANES;
    for (; v < end / LANES; v++) {
        fetch_for_vector(format, lines, v, reading);
        dot_vector(format, lines, v, reading->fields, biases, a + v * LANES, a_stride, 0, rows, sums);
    }
    if (end % LANES) {
        Tails tails;
        copy_tails(&tails, lines, bytes_of(format, v * LANES), bytes_of(format, end));
        dot_vector(format, tails.lines, 0, reading->fields, biases, a + v * LANES, a_stride, end % LANES, rows, sums);
    }
}
