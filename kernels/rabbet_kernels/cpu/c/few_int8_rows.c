/* A few rows of int8 times a large matrix of int8. The sums are exact, in int32. */
#include "dots.h"
#include "few_rows.h"

_Static_assert(STREAMS == 4, "The lines of a step fill the four bytes of a lane.");
typedef unsigned LaneBytes __attribute__((vector_size(VECTOR_BYTES), aligned(1)));
typedef short Shorts __attribute__((vector_size(VECTOR_BYTES)));

/* Four int8 in each lane, in the form in which this CPU multiplies them. The weights carry the
   bias, since a row's share of it is one number. */
#ifdef QUAD_BIAS
typedef struct { Dots all; } Quads;
INLINE Quads quads_of(LaneBytes x) { return (Quads){(Dots)x}; }
INLINE Quads weights_of(LaneBytes x) { return quads_of(x ^ 0x01010101u * QUAD_BIAS); }
INLINE Dots add_products(Dots sums, Quads weights, Quads a) { return dot_quads(sums, weights.all, a.all); }
#else
#define QUAD_BIAS 0
typedef struct { Dots even, odd; } Quads;
INLINE Quads quads_of(LaneBytes x) { return (Quads){(Dots)((Shorts)x << 8 >> 8), (Dots)((Shorts)x >> 8)}; }
INLINE Quads weights_of(LaneBytes x) { return quads_of(x); }
INLINE Dots add_products(Dots sums, Quads weights, Quads a) {
    return dot_pairs(dot_pairs(sums, weights.even, a.even), weights.odd, a.odd);
}
#endif

INLINE LaneBytes merged(unsigned mask, LaneBytes x, LaneBytes y) { return (x & mask) | (y & ~mask); }

/* Transposes the bytes of each lane, so that sums[row][f] has the columns 4 * lane + f. */
INLINE void add_vector(const StreamLines lines, i64 v, const Quads *a, const i64 rows, Dots sums[][4]) {
    LaneBytes halves[2][2];
    UNROLL for (int s = 0; s < 2; s++) {
        const LaneBytes x = ((const LaneBytes *)lines[s])[v], y = ((const LaneBytes *)lines[s + 2])[v];
        halves[0][s] = merged(0xffff, x, y << 16), halves[1][s] = merged(0xffff, x >> 16, y);
    }
    Quads weights[4];
    UNROLL for (int h = 0; h < 2; h++) {
#ifdef ADD_QUADS
        weights[2 * h] = weights_of(merged(0x00ff00ff, halves[h][0], halves[h][1] << 8));
        weights[2 * h + 1] = weights_of(merged(0x00ff00ff, halves[h][0] >> 8, halves[h][1]));
#else
        const Quads first = quads_of(halves[h][0]), second = quads_of(halves[h][1]);
        weights[2 * h] = (Quads){first.even, second.even}, weights[2 * h + 1] = (Quads){first.odd, second.odd};
#endif
    }
    for (i64 i = 0; i < rows; i++) UNROLL for (int f = 0; f < 4; f++) sums[i][f] = add_products(sums[i][f], weights[f], a[i]);
}

INLINE void add_lines(const Piece *piece, const i64 rows, Dots sums[][4], int *a_totals) {
    const FewRowsArgs *args = piece->args;
    const i64 length = piece->stretch.length;
    const Lead ahead = lead_for(length, piece->stretch.line_bytes);
    for (i64 step = 0; step < steps_of(piece); step++) {
        StreamLines lines;
        unsigned words[MAX_SUMMED_ROWS] = {0};
        UNROLL for (int s = 0; s < STREAMS; s++) {
            const i64 line = line_in(piece, step, s);
            lines[s] = codes_of(&piece->stretch, line, 8);
            for (i64 i = 0; i < rows && has_line(piece, step, s); i++) {
                const signed char factor = piece->stretch.a[i * args->a_row_stride + line * args->a_depth_stride];
                words[i] |= (unsigned)(unsigned char)factor << 8 * s, a_totals[i] += factor;
            }
        }
        Quads a[MAX_SUMMED_ROWS];
        for (i64 i = 0; i < rows; i++) a[i] = quads_of(words[i] + (LaneBytes){0});
        i64 v = 0;
        for (; v < length / VECTOR_BYTES; v++) {
            fetch_ahead(lines, v * VECTOR_BYTES, ahead);
            add_vector(lines, v, a, rows, sums + v * rows);
        }
        if (length % VECTOR_BYTES) {
            Tails tails;
            copy_tails(&tails, lines, v * VECTOR_BYTES, length);
            add_vector(tails.lines, 0, a, rows, sums + v * rows);
        }
    }
}

/* For b with contiguous rows. */
KERNEL(sum_of_int8_rows, FewRowsArgs) {
    const Piece piece = piece_of(args, operands, task);
    const i64 rows = args->rows, vectors = ceil_div(piece.stretch.length, VECTOR_BYTES);
    Dots(*sums)[4] = __builtin_memset(scratch, 0, vectors * rows * sizeof *sums);
    int a_totals[MAX_SUMMED_ROWS] = {0};
    if (rows == 1) add_lines(&piece, 1, sums, a_totals);
    else add_lines(&piece, rows, sums, a_totals);
    for (i64 i = 0; i < rows; i++)
        for (i64 v = 0; v < vectors; v++) {
            int in_order[VECTOR_BYTES];
            for (int l = 0; l < LANES; l++)
                UNROLL for (int f = 0; f < 4; f++) in_order[4 * l + f] = ((int *)sums[v * rows + i])[f * LANES + l] - QUAD_BIAS * a_totals[i];
            const i64 first = v * VECTOR_BYTES, count = least(VECTOR_BYTES, piece.stretch.length - first);
            for (i64 j = 0; j < count; j += LANES)
                store_vector(piece.c + i * args->columns + first + j, least(count - j, LANES) % LANES, *(Vector *)(in_order + j));
        }
    finish_piece(&piece, operands);
    return 0;
}

INLINE void dot_vector(const StreamLines lines, i64 v, const Quads *a, const int rows, Dots sums[][STREAMS]) {
    UNROLL for (int s = 0; s < STREAMS; s++) {
        const Quads weights = weights_of(((const LaneBytes *)lines[s])[v]);
        UNROLL for (int i = 0; i < rows; i++) sums[i][s] = add_products(sums[i][s], weights, a[i]);
    }
}

/* One or two rows, from `row` on, with a column from each stream. a is [vector][row]. */
INLINE void dot_streams(const Piece *piece, const StreamLines lines, Lead ahead, const i64 *columns, const Quads *a,
                        const int *a_totals, i64 row, const int rows) {
    const FewRowsArgs *args = piece->args;
    const i64 length = piece->stretch.length, stride = args->rows;
    Dots sums[2][STREAMS] = {0};
    i64 v = 0;
    for (; v < length / VECTOR_BYTES; v++) {
        fetch_ahead(lines, v * VECTOR_BYTES, ahead);
        dot_vector(lines, v, a + v * stride + row, rows, sums);
    }
    if (length % VECTOR_BYTES) {
        Tails tails;
        copy_tails(&tails, lines, v * VECTOR_BYTES, length);
        dot_vector(tails.lines, 0, a + v * stride + row, rows, sums);
    }
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int s = 0; s < STREAMS; s++)
            *result_at(piece, row + i, columns[s]) = add_lanes((Vector)sums[i][s]) - QUAD_BIAS * a_totals[row + i];
}

/* For b with contiguous columns, and a with contiguous rows. */
KERNEL(int8_dot_products, FewRowsArgs) {
    const Piece piece = piece_of(args, operands, task);
    const i64 rows = args->rows;
    Quads *a = scratch;
    int a_totals[MAX_SUMMED_ROWS] = {0};
    _Static_assert(MAX_SUMMED_ROWS * MAX_LENGTH * sizeof(Quads) / VECTOR_BYTES <= SCRATCH_BYTES, "The rows do not fit.");
    for (i64 i = 0; i < rows; i++) {
        const char *row = piece.stretch.a + i * args->a_row_stride + piece.stretch.start;
        char bytes[VECTOR_BYTES];
        for (i64 k = 0; k < piece.stretch.length; k += VECTOR_BYTES)
            a[k / VECTOR_BYTES * rows + i] = quads_of(*(const LaneBytes *)copy_tail(bytes, row + k, least(VECTOR_BYTES, piece.stretch.length - k)));
        for (i64 k = 0; QUAD_BIAS && k < piece.stretch.length; k++) a_totals[i] += (signed char)row[k];
    }
    const Lead ahead = lead_for(piece.stretch.length, piece.stretch.line_bytes);
    for (i64 step = 0; step < steps_of(&piece); step++) {
        StreamLines lines;
        i64 columns[STREAMS], i = 0;
        UNROLL for (int s = 0; s < STREAMS; s++) {
            columns[s] = line_in(&piece, step, s);
            lines[s] = codes_of(&piece.stretch, columns[s], 8);
        }
        for (; i + 2 <= rows; i += 2) dot_streams(&piece, lines, ahead, columns, a, a_totals, i, 2);
        if (i < rows) dot_streams(&piece, lines, ahead, columns, a, a_totals, i, 1);
    }
    finish_piece(&piece, operands);
    return 0;
}
