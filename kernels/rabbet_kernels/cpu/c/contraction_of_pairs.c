/* The product of two matrices of bfloat16, for a CPU that multiplies them as they are. Each T holds
   two depths, the first in its low half. The products are exact, and the sums are of float32. */
#include "dots.h"

#define ONLY_WITH_BFLOAT16 /* At the widest vectors, the CPU also has its instruction for rounding. */
#define WORD_DEPTHS 2
#define TILE_FETCHES WORD_DEPTHS
/* The pair is repeated as an integer, since as a float it might be flushed to zero. */
#define MULTIPLY_ADD(sums, a, b) dot_bfloat16_pairs(sums, *(const int *)&(a) + (Dots){0}, (Dots)(b))
#define FIRST_SUMS(panel) ((Vector){0})
#include "contraction_of_halves.h"

typedef struct { ConversionScratch copies; KeptSums kept; } PairsScratch;
_Static_assert(sizeof(PairsScratch) <= SCRATCH_BYTES, "a block must fit a thread's scratch");

/* Along the depth, halves already lie in pairs. A zero fills up the last. */
INLINE void copy_as_pairs(Destination to, Lines lines) {
    typedef char Bytes __attribute__((vector_size(VECTOR_BYTES), aligned(1)));
    Spare spare;
    for (i64 i = 0; i < lines.count; i++, to.first += to.line_stride) {
        const char *line = lines.first + 2 * lines.offsets[i];
        short *copy = (short *)to.first + to.skipped;
        for (i64 k = 0; k < lines.length; k += 2 * LANES)
            *(Bytes *)(copy + k) = *(const Bytes *)readable_in(lines, line + 2 * k, VECTOR_BYTES, &spare);
        copy[lines.length] = 0;
    }
}

INLINE Vector interleaved(const char *first, const char *second, unsigned mask) {
    return (Vector)(widen_halves(*(const uint16_packed *)first) | (widen_halves(*(const uint16_packed *)second) << 16 & mask));
}

/* Each two lines make one of pairs. A last one that is alone is paired with zeros. */
INLINE void interleave_lines(Destination to, Lines lines) {
    Spare spares[2];
    for (i64 i = 0; i < lines.count; i += 2, to.first += to.line_stride) {
        const int has_two = i + 1 < lines.count;
        const char *first = lines.first + 2 * lines.offsets[i], *second = lines.first + 2 * lines.offsets[i + has_two];
        T *panel = to.first + to.skipped;
        i64 j = 0;
        for (; j + TILE_COLUMNS <= lines.length; j += TILE_COLUMNS, panel += to.panel_stride)
            UNROLL for (int l = 0; l < TILE_COLUMNS; l += LANES)
                *(Vector *)(panel + l) = interleaved(first + 2 * (j + l), second + 2 * (j + l), -has_two);
        for (; j < lines.length; j += LANES, panel += LANES)
            *(Vector *)panel = interleaved(readable_in(lines, first + 2 * j, 2 * LANES, spares),
                                           readable_in(lines, second + 2 * j, 2 * LANES, spares + 1), -has_two);
    }
}

OUT_OF_LINE void copy_lines(Destination to, Lines lines) {
    if (lines.is_along_depth) copy_as_pairs(to, lines);
    else interleave_lines(to, lines);
}

KERNEL(contract_pairs, ContractHalvesArgs) {
    ContractTask t = start_contracting(&args->product, operands, 2, task, scratch);
    convert_halves(&t, &((PairsScratch *)scratch)->kept);
    return contract_depths(&t, t.operands + C);
}
