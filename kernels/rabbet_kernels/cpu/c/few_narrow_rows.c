/* A few rows of floats times a large matrix of narrow weights. Mostly the loops multiply by the codes
   as they read them, and scales are applied to sums. A line that `is_decoded` reaches them as PLAIN. */
#include "word_loops.h"

#define MAX_SUMS (MAX_SUMMED_ROWS * MAX_LENGTH / LANES)
#define EACH_FORMAT(F) F(PLAIN) F(BFLOAT16) F(FLOAT16) F(BYTES) F(NIBBLES) F(CRUMBS)

typedef struct {
    Vector sums[MAX_SUMS], totals[MAX_SUMS], decoded[STREAMS][MAX_LENGTH / LANES];
    Decoder decoder;
    const char *scales; /* Those that the sums will need next, if any. They are fetched meanwhile. */
} FewRowsScratch;
_Static_assert(sizeof(FewRowsScratch) <= SCRATCH_BYTES, "A thread's scratch is too small.");

INLINE const char *read_line(const int format, int is_decoded, const Stretch *stretch, FewRowsScratch *scratch, i64 line, int stream) {
    if (format != PLAIN || !is_decoded) return codes_of(stretch, line, code_bits(format));
    decode_stretch(stretch, &scratch->decoder, line, scratch->decoded[stream]);
    return (const char *)scratch->decoded[stream];
}

enum { BY_VECTORS, BY_WORDS, BY_ROUNDED_WORDS };

INLINE void add_narrow_lines(const int format, const int loops, const i64 rows, const Piece *piece,
                             FewRowsScratch *scratch, const i64 *listed, i64 count) {
    const FewRowsArgs *args = piece->args;
    const Stretch *stretch = &piece->stretch;
    const Reading reading = {stretch->length, stretch->line_bytes, scratch->decoder.fields};
    const int divides = is_integer(format) && stretch->decoding->divisors == ACROSS;
    const i64 steps = ceil_div(count, STREAMS), fetched = scratch->scales ? ceil_div(stretch->length * sizeof(float), steps * CACHE_LINE) : 0;
    for (i64 step = 0; step < steps; step++) {
        for (i64 i = 0; i < fetched; i++) __builtin_prefetch(scratch->scales + (step * fetched + i) * CACHE_LINE, 0, 2);
        StreamLines lines;
        float a[MAX_SUMMED_ROWS][STREAMS];
        UNROLL for (int s = 0; s < STREAMS; s++) {
            const i64 at = loops == BY_VECTORS ? s * steps + step : step * STREAMS + s;
            const i64 is_left = at < count, line = listed[is_left ? at : 0];
            lines[s] = is_left ? read_line(format, args->is_decoded, stretch, scratch, line, s) : (const char *)no_line;
            for (i64 i = 0; i < rows; i++) {
                const float factor = ((const float *)stretch->a)[i * args->a_row_stride + line * args->a_depth_stride];
                a[i][s] = !is_left ? 0 : divides ? factor / stretch->divisors[line] : factor;
            }
        }
        if (loops == BY_VECTORS) add_lines(format, lines, &reading, scratch->decoder.biases, a, rows, scratch->sums);
        else add_words(loops == BY_ROUNDED_WORDS, lines, stretch, &scratch->decoder, a[0], scratch->sums);
    }
}

/* Lines that share their biases and scales, which the decoder has loaded. */
OUT_OF_LINE void add_listed_lines(const Piece *piece, FewRowsScratch *scratch, const i64 *listed, i64 count) {
    const FewRowsArgs *args = piece->args;
    if (args->by_words) {
        arrange_biases(scratch->decoder.biases, piece->stretch.length);
        if (args->is_decoded) to_field_order(scratch->decoder.scales, piece->stretch.length);
        if (args->is_decoded) add_narrow_lines(NIBBLES, BY_ROUNDED_WORDS, 1, piece, scratch, listed, count);
        else add_narrow_lines(NIBBLES, BY_WORDS, 1, piece, scratch, listed, count);
        return;
    }
#define CASE(format)                                                                                    \
    case format:                                                                                        \
        if (args->rows == 1) add_narrow_lines(format, BY_VECTORS, 1, piece, scratch, listed, count);    \
        else add_narrow_lines(format, BY_VECTORS, args->rows, piece, scratch, listed, count);           \
        break;
    switch (args->is_decoded ? PLAIN : args->weights.decoding.format) { EACH_FORMAT(CASE) }
#undef CASE
}

/* A stable merge sort, which has nothing to do unless GPTQ has shuffled the groups. */
OUT_OF_LINE void sort_by_group(i64 *lines, i64 count, const i64 *groups) {
    i64 half = 1, earlier[count / 2 + 1];
    while (half < count && groups[lines[half - 1]] <= groups[lines[half]]) half++;
    if (half >= count) return;
    half = count / 2;
    sort_by_group(lines, half, groups), sort_by_group(lines + half, count - half, groups);
    __builtin_memcpy(earlier, lines, half * sizeof *lines);
    for (i64 i = 0, j = half; i < half;) {
        const i64 to = i + j - half;
        lines[to] = j < count && groups[lines[j]] < groups[earlier[i]] ? lines[j++] : earlier[i++];
    }
}

/* Moves a group's sums, times their scales, into the totals. */
OUT_OF_LINE void add_to_totals(const Piece *piece, FewRowsScratch *scratch, i64 vectors) {
    const i64 rows = piece->args->rows, length = piece->stretch.length;
    if (piece->args->by_words) from_field_order(scratch->sums, length);
    for (i64 row = 0; row < rows; row++)
        for (i64 j = 0, i = row; j < length; j += LANES, i += rows)
            scratch->totals[i] += scratch->sums[i] * load_vector((const float *)scratch->scales + j, j + LANES > length ? length - j : 0);
    __builtin_memset(scratch->sums, 0, vectors * rows * sizeof(Vector));
}

/* Takes the lines group by group, in whatever order they are stored. Returns their sums. */
INLINE Vector *add_groups(const Piece *piece, FewRowsScratch *scratch, i64 *lines, i64 vectors) {
    const Stretch *stretch = &piece->stretch;
    const i64 *groups = stretch->groups, are_scaled = piece->args->is_decoded;
    if (!are_scaled) __builtin_memset(scratch->totals, 0, vectors * piece->args->rows * sizeof(Vector));
    sort_by_group(lines, piece->lines, groups);
    for (i64 first = 0, end = 0; first < piece->lines; first = end) {
        const i64 group = groups[lines[first]];
        while (end < piece->lines && groups[lines[end]] == group) end++;
        if (are_scaled) load_group(stretch, &scratch->decoder, group);
        else load_zeros(stretch, &scratch->decoder, group), scratch->scales = scales_at(stretch, group, stretch->start);
        add_listed_lines(piece, scratch, lines + first, end - first);
        if (!are_scaled) add_to_totals(piece, scratch, vectors);
    }
    return are_scaled ? scratch->sums : scratch->totals;
}

/* For weights with contiguous rows. */
KERNEL(sum_of_narrow_rows, FewRowsArgs) {
    const Piece piece = piece_of(args, operands, task);
    const Decoding *decoding = piece.stretch.decoding;
    FewRowsScratch *own = scratch;
    const i64 vectors = ceil_div(piece.columns, CHUNK) * CHUNK / LANES;
    Vector *sums = __builtin_memset(own->sums, 0, vectors * args->rows * sizeof(Vector));
    i64 lines[MAX_SUMMED];
    for (i64 i = 0; i < piece.lines; i++) lines[i] = piece.first_line + i;
    start_decoder(&piece.stretch, &own->decoder);
    own->scales = 0;
    if (decoding->groups == ACROSS) sums = add_groups(&piece, own, lines, vectors);
    else add_listed_lines(&piece, own, lines, piece.lines);
    if (args->by_words && sums == own->sums) from_field_order(sums, piece.columns);
    store_line_sums(&piece, sums, decoding->divisors == ALONG && !args->is_decoded ? piece.stretch.divisors + piece.first_column : 0);
    finish_piece(&piece, operands);
    return 0;
}

/* The products of one or two rows with a column from each stream. */
INLINE void dot_narrow_lines(const int format, const Piece *piece, const Decoder *decoder, const StreamLines lines,
                             const i64 *columns, i64 row, const int rows) {
    const Stretch *stretch = &piece->stretch;
    const Reading reading = {stretch->length, stretch->line_bytes, decoder->fields};
    const i64 stride = piece->args->a_row_stride;
    const float *a = (const float *)stretch->a + row * stride + stretch->start;
    Vector totals[2][STREAMS] = {0};
    if (!is_integer(format)) dot_lines(format, lines, &reading, 0, 0, stretch->length, a, stride, rows, totals);
    else
        for (const Run *run = decoder->runs; run < decoder->runs + decoder->run_count; run++) {
            Vector sums[2][STREAMS] = {0}, biases[STREAMS];
            UNROLL for (int s = 0; s < STREAMS; s++) biases[s] = line_bias(stretch, decoder, run->group, columns[s]);
            dot_lines(format, lines, &reading, biases, run->first, run->end, a, stride, rows, sums);
            UNROLL for (int s = 0; s < STREAMS; s++)
                UNROLL for (int i = 0; i < rows; i++) totals[i][s] += float_scale(stretch, run->group, columns[s]) * sums[i][s];
        }
    UNROLL for (int s = 0; s < STREAMS; s++)
        UNROLL for (int i = 0; i < rows; i++) {
            const float sum = add_lanes(totals[i][s]);
            *result_at(piece, row + i, columns[s]) = is_integer(format) ? divided(stretch, sum, columns[s]) : sum;
        }
}

INLINE void dot_narrow_columns(const int format, int is_decoded, const Piece *piece, FewRowsScratch *scratch) {
    for (i64 step = 0, rows = piece->args->rows; step < steps_of(piece); step++) {
        StreamLines lines;
        i64 columns[STREAMS], row = 0;
        UNROLL for (int s = 0; s < STREAMS; s++) {
            columns[s] = line_in(piece, step, s);
            lines[s] = read_line(format, is_decoded, &piece->stretch, scratch, columns[s], s);
        }
        for (; row + 2 <= rows; row += 2) dot_narrow_lines(format, piece, &scratch->decoder, lines, columns, row, 2);
        if (row < rows) dot_narrow_lines(format, piece, &scratch->decoder, lines, columns, row, 1);
    }
}

/* For weights with contiguous columns, and a with contiguous rows. */
KERNEL(narrow_dot_products, FewRowsArgs) {
    const Piece piece = piece_of(args, operands, task);
    FewRowsScratch *own = scratch;
    start_decoder(&piece.stretch, &own->decoder);
    i64 starts = 0; /* Only the values of the groups tell how well their runs fit the vectors. */
    for (i64 i = 0; i < own->decoder.run_count; i++) starts |= own->decoder.runs[i].first;
    const int by_words = args->by_words && starts % CHUNK == 0, is_decoded = args->is_decoded || starts % LANES;
    if (by_words && is_decoded) dot_words(1, &piece, &own->decoder, own->decoded[0]);
    else if (by_words) dot_words(0, &piece, &own->decoder, own->decoded[0]);
    else
#define CASE(format) case format: dot_narrow_columns(format, is_decoded, &piece, own); break;
        switch (is_decoded ? PLAIN : args->weights.decoding.format) { EACH_FORMAT(CASE) }
#undef CASE
    finish_piece(&piece, operands);
    return 0;
}
