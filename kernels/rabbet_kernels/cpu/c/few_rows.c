/* A few rows times a large matrix, both of T. */
#include "line_loops.h"

INLINE void add_plain_lines(const Piece *piece, const i64 rows, Vector *sums) {
    const FewRowsArgs *args = piece->args;
    const Reading reading = reading_of(PLAIN, &piece->stretch, (Fields){});
    for (i64 step = 0; step < steps_of(piece); step++) {
        StreamLines lines;
        T a[MAX_SUMMED_ROWS][STREAMS];
        UNROLL for (int s = 0; s < STREAMS; s++) {
            const i64 line = line_in(piece, step, s), is_left = has_line(piece, step, s);
            lines[s] = is_left ? codes_of(&piece->stretch, line, code_bits(PLAIN)) : (const char *)no_line;
            for (i64 i = 0; i < rows; i++)
                a[i][s] = is_left ? ((const T *)piece->stretch.a)[i * args->a_row_stride + line * args->a_depth_stride] : 0;
        }
        add_lines(PLAIN, lines, &reading, 0, a, rows, sums);
    }
}

/* For b with contiguous rows. */
KERNEL(sum_of_rows, FewRowsArgs) {
    const Piece piece = piece_of(args, operands, task);
    Vector *sums = __builtin_memset(scratch, 0, ceil_div(piece.columns, LANES) * args->rows * sizeof(Vector));
    if (args->rows == 1) add_plain_lines(&piece, 1, sums);
    else add_plain_lines(&piece, args->rows, sums);
    store_line_sums(&piece, sums, 0);
    finish_piece(&piece, operands);
    return 0;
}

INLINE void dot_plain_lines(const Piece *piece, const Reading *reading, const StreamLines lines, i64 step, i64 row, const int rows) {
    const Stretch *stretch = &piece->stretch;
    const i64 stride = piece->args->a_row_stride;
    Vector sums[2][STREAMS] = {0};
    dot_lines(PLAIN, lines, reading, 0, 0, stretch->length, (const T *)stretch->a + row * stride + stretch->start, stride, rows, sums);
    UNROLL for (int s = 0; s < STREAMS; s++)
        UNROLL for (int i = 0; i < rows; i++) *result_at(piece, row + i, line_in(piece, step, s)) = add_lanes(sums[i][s]);
}

/* For b with contiguous columns, and a with contiguous rows. */
KERNEL(dot_products, FewRowsArgs) {
    const Piece piece = piece_of(args, operands, task);
    const Reading reading = reading_of(PLAIN, &piece.stretch, (Fields){});
    for (i64 step = 0; step < steps_of(&piece); step++) {
        StreamLines lines;
        UNROLL for (int s = 0; s < STREAMS; s++) lines[s] = codes_of(&piece.stretch, line_in(&piece, step, s), code_bits(PLAIN));
        i64 row = 0;
        for (; row + 2 <= args->rows; row += 2) dot_plain_lines(&piece, &reading, lines, step, row, 2);
        if (row < args->rows) dot_plain_lines(&piece, &reading, lines, step, row, 1);
    }
    finish_piece(&piece, operands);
    return 0;
}
