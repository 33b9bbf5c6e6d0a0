/* A few rows of floats times a large matrix of narrow weights. Mostly the loops multiply by the codes
   as they read them, and scales are applied to sums. A line that `is_decoded` reaches them as PLAIN. */
#include "word_loops.h"

#define MAX_SUMS (MAX_SUMMED_ROWS * MAX_LENGTH / LANES)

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

INLINE void add_narrow_lines(const int format, const i64 rows, const Piece *piece, FewRowsScratch *scratch, const i64 *listed, i64 count) {
    const FewRowsArgs *args = piece->args;
    const Stretch *stretch = &piece->stretch;
    const Reading reading = reading_of(format, stretch, scratch->decoder.fields);
    const int divides = is_integer(format) && stretch->decoding->divisors == ACROSS;
    const i64 steps = ceil_div(count, STREAMS), fetched = scratch->scales ? ceil_div(stretch->length * sizeof(float), steps * CACHE_LINE) : 0;
    for (i64 step = 0; step < steps; step++) {
        for (i64 i = 0; i < fetched; i++) __builtin_prefetch(scratch->scales + (step * fetched + i) * CACHE_LINE, 0, 2);
        StreamLines lines;
        float a[MAX_SUMMED_ROWS][STREAMS];
        UNROLL for (int s = 0; s < STREAMS; s++) {
            const i64 at = s * steps + step, is_left = at < count, line = listed[is_left ? at : 0];
            lines[s] = is_left ? read_line(format, args->is_decoded, stretch, scratch, line, s) : (const char *)no_line;
            for (i64 i = 0; i < rows; i++) {
                const float factor = ((const float *)stretch->a)[i * args->a_row_stride + line * args->a_depth_stride];
                a[i][s] = !is_left ? 0 : divides ? factor / stretch->divisors[line] : factor;
            }
        }
        add_lines(format, lines, &reading, scratch->decoder.biases, a, rows, scratch->sums);
    }
}

/* Lines of one group, or of weights that have none. */
OUT_OF_LINE void add_listed_lines(const Piece *piece, FewRowsScratch *scratch, i64 group, const i64 *listed, i64 count) {
    const FewRowsArgs *args = piece->args;
    const Stretch *stretch = &piece->stretch;
    if (args->by_words) {
        load_field_biases(stretch, &scratch->decoder, group);
        if (!args->is_decoded) return add_words(0, piece, &scratch->decoder, listed, count, scratch->scales, scratch->sums);
        load_scales(stretch, &scratch->decoder, group);
        to_field_order(scratch->decoder.scales, stretch->length);
        return add_words(1, piece, &scratch->decoder, listed, count, 0, scratch->sums);
    }
    if (stretch->decoding->groups == ACROSS && !args->is_decoded) load_zeros(stretch, &scratch->decoder, group);
#define CASE(format)                                                                                    \
    case format:                                                                                        \
        if (args->rows == 1) add_narrow_lines(format, 1, piece, scratch, listed, count);                \
        else add_narrow_lines(format, args->rows, piece, scratch, listed, count);                       \
        break;
    switch (args->is_decoded ? PLAIN : args->weights.decoding.format) { EACH_FORMAT(CASE) }
#undef CASE
}

/* A stable merge sort. */
OUT_OF_LINE void sort_by_group(i64 *lines, i64 count, const i64 *groups) {
    if (count < 2) return;
    i64 half = count / 2, earlier[half];
    sort_by_group(lines, half, groups), sort_by_group(lines + half, count - half, groups);
    __builtin_memcpy(earlier, lines, half * sizeof *lines);
    for (i64 i = 0, j = half; i < half;) {
        const i64 to = i + j - half;
        lines[to] = j < count && groups[lines[j]] < groups[earlier[i]] ? lines[j++] : earlier[i++];
    }
}

/* They are, unless GPTQ has shuffled them. */
INLINE int are_in_order(const i64 *groups, i64 count) {
    Longs steps = {0};
    i64 any = 0, i = 1;
    for (; i + LONG_LANES <= count; i += LONG_LANES) steps |= *(const Longs *)(groups + i) - *(const Longs *)(groups + i - 1);
    for (; i < count; i++) any |= groups[i] - groups[i - 1];
    UNROLL for (int l = 0; l < LONG_LANES; l++) any |= steps[l];
    return any >= 0;
}

/* How many of the sorted lines are in the group of the first. */
INLINE i64 group_size(const i64 *lines, i64 count, const i64 *groups) {
    i64 last = 0;
    for (i64 step = MAX_SUMMED / 2; step; step /= 2)
        if (last + step < count && groups[lines[last + step]] == groups[*lines]) last += step;
    return last + 1;
}

/* Moves a group's sums, times their scales, into the totals. */
OUT_OF_LINE void add_to_totals(const Piece *piece, FewRowsScratch *scratch) {
    const i64 rows = piece->args->rows, length = piece->stretch.length;
    const char *scales = scratch->scales;
    Vector *sums = scratch->sums, *totals = scratch->totals;
    if (piece->args->by_words)
        for (i64 j = 0; j < length; j += CHUNK, sums += 8, totals += 8) {
            Vector x[8];
            UNROLL for (int v = 0; v < 8; v++) x[v] = sums[v], sums[v] = (Vector){0};
            from_field_order(x, CHUNK);
            if (j + CHUNK <= length) UNROLL for (int v = 0; v < 8; v++) totals[v] += x[v] * ((const Vector *)scales)[j / LANES + v];
            else UNROLL for (int v = 0; v < 8; v++) totals[v] += x[v] * load_words_left(scales, j + v * LANES, length);
        }
    else
        for (i64 j = 0; j < length; j += LANES)
            for (i64 row = 0; row < rows; row++) *totals++ += *sums * load_words_left(scales, j, length), *sums++ = (Vector){0};
}

/* For weights with contiguous rows. It takes them group by group, in whatever order they are stored. */
KERNEL(sum_of_narrow_rows, FewRowsArgs) {
    const Piece piece = piece_of(args, operands, task);
    const Stretch *stretch = &piece.stretch;
    const i64 *groups = stretch->decoding->groups == ACROSS ? stretch->groups : 0;
    const int scales_sums = groups && !args->is_decoded;
    FewRowsScratch *own = scratch;
    const i64 bytes = ceil_div(piece.columns, CHUNK) * CHUNK * args->rows * sizeof(float);
    __builtin_memset(own->sums, 0, bytes), __builtin_memset(own->totals, 0, scales_sums * bytes);
    start_decoder(stretch, &own->decoder);

    i64 lines[MAX_SUMMED];
    count_up(lines, piece.lines, piece.first_line, 1);
    if (groups && !are_in_order(groups + piece.first_line, piece.lines)) sort_by_group(lines, piece.lines, groups);
    for (i64 first = 0, count; first < piece.lines; first += count) {
        const i64 group = groups ? groups[lines[first]] : 0;
        count = groups ? group_size(lines + first, piece.lines - first, groups) : piece.lines;
        own->scales = scales_sums ? scales_at(stretch, group, stretch->start) : 0;
        add_listed_lines(&piece, own, group, lines + first, count);
        if (scales_sums) add_to_totals(&piece, own);
    }

    if (args->by_words && !scales_sums) from_field_order(own->sums, piece.columns);
    const int divides = stretch->decoding->divisors == ALONG && !args->is_decoded;
    store_line_sums(&piece, scales_sums ? own->totals : own->sums, divides ? stretch->divisors + piece.first_column : 0);
    finish_piece(&piece, operands);
    return 0;
}

/* The products of one or two rows with a column from each stream. */
INLINE void dot_narrow_lines(const int format, const Piece *piece, const Decoder *decoder, const Reading *reading,
                             const StreamLines lines, const i64 *columns, i64 row, const int rows) {
    const Stretch *stretch = &piece->stretch;
    const i64 stride = piece->args->a_row_stride;
    const float *a = (const float *)stretch->a + row * stride + stretch->start;
    Vector totals[2][STREAMS] = {0};
    if (!is_integer(format)) dot_lines(format, lines, reading, 0, 0, stretch->length, a, stride, rows, totals);
    else
        for (const Run *run = decoder->runs; run < decoder->runs + decoder->run_count; run++) {
            Vector sums[2][STREAMS] = {0}, biases[STREAMS];
            UNROLL for (int s = 0; s < STREAMS; s++) biases[s] = line_bias(stretch, decoder, run->group, columns[s]);
            dot_lines(format, lines, reading, biases, run->first, run->end, a, stride, rows, sums);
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
    const Reading reading = reading_of(format, &piece->stretch, scratch->decoder.fields);
    for (i64 step = 0, rows = piece->args->rows; step < steps_of(piece); step++) {
        StreamLines lines;
        i64 columns[STREAMS], row = 0;
        UNROLL for (int s = 0; s < STREAMS; s++) {
            columns[s] = line_in(piece, step, s);
            lines[s] = read_line(format, is_decoded, &piece->stretch, scratch, columns[s], s);
        }
        for (; row + 2 <= rows; row += 2) dot_narrow_lines(format, piece, &scratch->decoder, &reading, lines, columns, row, 2);
        if (row < rows) dot_narrow_lines(format, piece, &scratch->decoder, &reading, lines, columns, row, 1);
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
