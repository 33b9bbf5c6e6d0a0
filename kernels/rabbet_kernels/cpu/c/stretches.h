/* Where a task finds its weights. cpu/decoding.py describes how they are stored. */
#pragma once
#include "products.h"

/* The same part of each line, in one item of the batch. Without groups, all lines share a scale of
   1 and a zero of 0. */
typedef struct {
    const Decoding *decoding;
    const char *a, *codes, *scales, *zeros;
    const i64 *groups;
    const float *divisors;
    i64 line_bytes, start, length;
} Stretch;

INLINE Stretch stretch_of(const StoredWeights *weights, char *const *operands, i64 item, i64 start, i64 length) {
    const char *reads[6] = {0};
    for (i64 i = 0; i < weights->reads; i++) reads[i] = operands[i];
    for (i64 axis = weights->batch_sizes.count; axis--;) {
        const i64 at = take_piece(ITEMS(weights->batch_sizes)[axis], &item);
        for (i64 i = 0; i < weights->reads; i++) reads[i] += at * ITEMS(weights->batch_bytes)[axis * weights->reads + i];
    }
    static const float one = 1;
    if (!weights->decoding.groups) reads[5] = reads[2], reads[2] = (const char *)&one, reads[3] = "";
    return (Stretch){&weights->decoding, reads[0], reads[1], reads[2], reads[3], (const i64 *)reads[4],
                   (const float *)reads[5], weights->line_bytes, start, length};
}

/* The end of a line, with zeros to fill a vector. */
OUT_OF_LINE const char *copy_tail(char tail[VECTOR_BYTES], const char *from, i64 bytes) {
    __builtin_memset(tail, 0, VECTOR_BYTES);
    return __builtin_memcpy(tail, from, bytes);
}
