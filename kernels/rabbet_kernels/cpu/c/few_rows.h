/* What the kernels share that multiply a few rows by a large matrix, as in a decoder's step.

   The time goes into reading that matrix, so they read it once, in the order in which it lies. A
   task divides its lines into STREAMS distant runs, and takes a line from each at a time. A core's
   prefetchers follow several long runs at twice the speed of neighbouring lines. */
#pragma once
#include "epilogue.h"
#include "stretches.h"

#define FETCHED_AHEAD 2048 /* Bytes of each stream. */

typedef const char *StreamLines[STREAMS];

/* A task's part of a product. */
typedef struct {
    const FewRowsArgs *args;
    Stretch stretch;
    i64 first_line, lines, first_column, columns;
    T *c; /* At the first column. */
} Piece;

INLINE Piece piece_of(const FewRowsArgs *args, char *const *operands, i64 task) {
    const i64 column = take_piece(args->column_blocks.pieces, &task) * args->column_blocks.size;
    const i64 part = take_piece(args->parts.pieces, &task), depth = part * args->parts.size;
    const i64 columns = least(args->column_blocks.size, args->columns - column);
    const i64 depths = least(args->parts.size, args->depth - depth);
    T *c = (T *)operands[args->weights.reads] + (part * args->batch_size + task) * args->rows * args->columns + column;
    if (args->weights.lines_are_columns)
        return (Piece){args, stretch_of(&args->weights, operands, task, depth, depths), column, columns, column, columns, c};
    return (Piece){args, stretch_of(&args->weights, operands, task, column, columns), depth, depths, column, columns, c};
}

INLINE void finish_piece(const Piece *piece, char *const *operands) {
    const FewRowsArgs *args = piece->args;
    const i64 first_row = (piece->c - (T *)operands[args->weights.reads]) / args->columns;
    run_epilogue(operands + args->weights.reads + 1, first_row, piece->first_column, args->rows, piece->columns);
}

INLINE T *result_at(const Piece *piece, i64 row, i64 column) {
    return piece->c + row * piece->args->columns + column - piece->first_column;
}

INLINE i64 steps_of(const Piece *piece) { return ceil_div(piece->lines, STREAMS); }
INLINE int has_line(const Piece *piece, i64 step, int stream) { return stream * steps_of(piece) + step < piece->lines; }

/* A stream that has run out repeats the last line. */
INLINE i64 line_in(const Piece *piece, i64 step, int stream) {
    return piece->first_line + least(stream * steps_of(piece) + step, piece->lines - 1);
}

INLINE const char *codes_of(const Stretch *stretch, i64 line, const int bits) {
    return stretch->codes + line * stretch->line_bytes + (stretch->start * bits >> 3);
}

/* The distance from a byte of a line to what its stream reads FETCHED_AHEAD bytes later. From the
   byte `turn` on, that lies one line further. */
typedef struct { i64 turn, before, after; } Lead;

/* For streams that take so many `bytes` of each line. */
INLINE Lead lead_for(i64 bytes, i64 line_bytes) {
    const i64 gap = line_bytes - bytes, distance = FETCHED_AHEAD + FETCHED_AHEAD / bytes * gap;
    return (Lead){bytes - FETCHED_AHEAD % bytes, distance, distance + gap};
}

INLINE void fetch_ahead(const StreamLines lines, i64 at, Lead ahead) {
    UNROLL for (int s = 0; s < STREAMS; s++) __builtin_prefetch(lines[s] + at + (at < ahead.turn ? ahead.before : ahead.after));
}

typedef struct { char bytes[STREAMS][VECTOR_BYTES]; StreamLines lines; } Tails;

INLINE void copy_tails(Tails *tails, const StreamLines lines, i64 from, i64 to) {
    UNROLL for (int s = 0; s < STREAMS; s++) tails->lines[s] = copy_tail(tails->bytes[s], lines[s] + from, to - from);
}
