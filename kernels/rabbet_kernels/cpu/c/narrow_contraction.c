/* Products in float32 of halves and of coded weights, which become floats in the thread's scratch. */
#define WORD_DEPTHS 1
#include "contraction_of_halves.h"
#include "decoding.h"
#include "zeros.h"

typedef struct {
    union { ConversionScratch copies; SparseScratch sparse; };
    union {
        KeptSums kept;
        struct { Decoder decoder; Vector line[MAX_LENGTH / LANES]; };
    };
} NarrowScratch;
_Static_assert(sizeof(NarrowScratch) <= SCRATCH_BYTES, "a block must fit a thread's scratch");

INLINE i64 size_of_a(const ContractHalvesArgs *args) { return args->a.format == PLAIN ? sizeof(T) : 2; }
INLINE StoredA stored_a(const ContractTask *t) { return (StoredA){t->operands[A] + t->start[A] * t->a_size, halves_args(t)->a.format}; }

INLINE Vector vector_of_a(StoredA a, i64 offset) { return load_floats(a.first, offset, a.format); }

INLINE T element_of_a(StoredA a, i64 offset) {
    if (a.format == PLAIN) return ((const T *)a.first)[offset];
    const unsigned short *half = (const unsigned short *)a.first + offset;
    return (a.format == BFLOAT16 ? splat_bfloat16(half) : splat_float16(half))[0];
}

INLINE void widen_lines(const int format, Destination to, Lines lines) {
    Spare spare;
    for (i64 i = 0; i < lines.count; i++, to.first += to.line_stride) {
        const char *line = lines.first + 2 * lines.offsets[i];
        T *panel = to.first + to.skipped;
        i64 j = 0;
        for (; j + TILE_COLUMNS <= lines.length; j += TILE_COLUMNS, panel += to.panel_stride)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) ((Vector *)panel)[v] = load_floats(line, j + v * LANES, format);
        for (; j < lines.length; j += LANES, panel += LANES)
            *(Vector *)panel = load_floats(readable_in(lines, line + 2 * j, 2 * LANES, &spare), 0, format);
    }
}

OUT_OF_LINE void copy_lines(Destination to, Lines lines) {
    if (lines.format == BFLOAT16) widen_lines(BFLOAT16, to, lines);
    else widen_lines(FLOAT16, to, lines);
}

/* For so many lines that share the decoder's biases and scales. Those stay in registers down each panel. */
INLINE void decode_alike(const int format, const int rounding, const Stretch *stretch, const Decoder *decoder, i64 line, i64 count,
                         T *panel, i64 panel_stride) {
    const Fields fields = decoder->fields;
    const i64 line_bytes = stretch->line_bytes, divided = stretch->decoding->divisors;
    const float *divisors = stretch->divisors;
    for (i64 j = 0; j < stretch->length; j += TILE_COLUMNS, panel += panel_stride) {
        Vector biases[TILE_VECTORS], scales[TILE_VECTORS], *to = (Vector *)panel;
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            biases[v] = decoder->biases[j / LANES + v];
            scales[v] = stretch->decoding->groups ? decoder->scales[j / LANES + v] : constant(float32, 1);
        }
        const i64 column = stretch->start + j;
        const char *codes = stretch->codes + line * line_bytes + bytes_of(format, column);
        for (i64 k = line; k < line + count; k++, codes += line_bytes)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                const Vector x = rounded_to(rounding, load_weights(format, codes, v, fields, biases + v) * scales[v]);
                if (!divided) *to++ = x;
                else *to++ = rounded_to(rounding, x / (divided == ALONG ? ((const Vector *)(divisors + column))[v] : splat_float32(divisors + k)));
            }
    }
}

/* Decodes some of the `most` rows from `line` on, and returns how many. */
OUT_OF_LINE i64 decode_rows(const Stretch *stretch, NarrowScratch *s, i64 line, i64 most, T *panels, i64 panel_stride) {
    const Decoding *d = stretch->decoding;
    if (is_integer(d->format) && d->format != SHARED && d->groups != ALONG && stretch->length % TILE_COLUMNS == 0) {
        i64 count = d->groups ? 1 : most;
        while (count < most && stretch->groups[line + count] == stretch->groups[line]) count++;
        load_group_of(stretch, &s->decoder, line);
#define CASE(codes, type) if (d->format == codes && d->rounding == type) decode_alike(codes, type, stretch, &s->decoder, line, count, panels, panel_stride);
#define CASES(codes) CASE(codes, PLAIN) CASE(codes, BFLOAT16) CASE(codes, FLOAT16)
        CASES(BYTES) CASES(NIBBLES) CASES(CRUMBS)
#undef CASES
#undef CASE
        return count;
    }
    decode_stretch(stretch, &s->decoder, line, s->line);
    for (i64 p = 0, count = ceil_div(stretch->length, TILE_COLUMNS); p < count; p++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) ((Vector *)(panels + p * panel_stride))[v] = s->line[p * TILE_VECTORS + v];
    return 1;
}

static NextBlock decode_panels(const ContractTask *t, Block *block, Depths at, i64 *panel_stride) {
    const StoredWeights *weights = &((const ContractCodesArgs *)t->args)->weights;
    NarrowScratch *s = (NarrowScratch *)t->s;
    T *panels = t->s->panels;
    const i64 by_column = weights->lines_are_columns, stride = *panel_stride = at.depth * TILE_COLUMNS;
    const Stretch stretch = stretch_of(weights, t->operands, t->item, by_column ? at.k : t->first_column, by_column ? at.depth : t->columns);
    start_decoder(&stretch, &s->decoder);
    block->b_stride = TILE_COLUMNS;
    for (i64 k = 0; !by_column && k < at.depth;) k += decode_rows(&stretch, s, at.k + k, at.depth - k, panels + k * TILE_COLUMNS, stride);
    for (i64 j = 0; by_column && j < t->columns; j += LANES) {
        for (i64 i = 0; i < least(LANES, t->columns - j); i++)
            decode_stretch(&stretch, &s->decoder, t->first_column + j + i, (Vector *)(s->copies.columns + i * COPY_STRIDE));
        place_columns(panels, stride, j, s->copies.columns, at.depth);
    }
    const i64 format = weights->decoding.format, bits = code_bits(format);
    const i64 line_bytes = weights->line_bytes * weights->decoding.bits / bits; /* Less, if lines share their bytes. */
    const char *next = stretch.codes + (by_column ? at.next_column : at.next_k) * line_bytes +
                       bytes_of(format, by_column ? at.next_k : at.next_column);
    return (by_column ? next_columns_of_b : next_rows_of_b)(next, line_bytes, bits, 1);
}

OUT_OF_LINE int contract_narrow(ContractTask *t, char *const *result) {
    t->shortcut = skip_zeros;
    return contract_depths(t, result);
}

KERNEL(contract_halves, ContractHalvesArgs) {
    ContractTask t = start_contracting(&args->product, operands, size_of_a(args), task, scratch);
    convert_halves(&t, &((NarrowScratch *)scratch)->kept);
    return contract_narrow(&t, t.operands + C);
}

KERNEL(contract_codes, ContractCodesArgs) {
    ContractTask t = start_contracting(&args->halves.product, operands, size_of_a(&args->halves), task, scratch);
    convert_halves(&t, &((NarrowScratch *)scratch)->kept);
    t.pack_b = decode_panels;
    return contract_narrow(&t, operands + args->weights.reads);
}
