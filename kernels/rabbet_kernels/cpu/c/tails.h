/* The first `count` lanes of a vector, for elements of four or eight bytes. No other memory is
   touched, and a load leaves 0 in the other lanes. */
#pragma once
#include "kernel.h"

#define load_tail(p, count) load_words(p, (count) * (sizeof *(p) / 4))
#define store_tail(p, count, x) store_words(p, (count) * (sizeof *(p) / 4), (Words)(x))

typedef float Words __attribute__((vector_size(VECTOR_BYTES)));

#if defined(__AVX512F__) && VECTOR_BYTES == 64
#define load_words(p, n) __builtin_ia32_loadups512_mask((float *)(p), (Words){0}, (1 << (n)) - 1)
#define store_words(p, n, x) __builtin_ia32_storeups512_mask((float *)(p), x, (1 << (n)) - 1)
#elif defined(__AVX__) && VECTOR_BYTES == 32
#define words_below(n) ((int __attribute__((vector_size(32)))){0, 1, 2, 3, 4, 5, 6, 7} < (int)(n))
#define load_words(p, n) __builtin_ia32_maskloadps256((Words *)(p), words_below(n))

/* For fewer than 8. On AMD's CPUs, a masked store takes three times as long as these. */
INLINE void store_words(void *p, i64 n, Words x) {
    typedef float Half __attribute__((vector_size(16)));
    Half rest = {x[0], x[1], x[2], x[3]};
    if (n & 4) __builtin_memcpy(p, &rest, 16), p += 16, rest = (Half){x[4], x[5], x[6], x[7]};
    if (n & 2) __builtin_memcpy(p, &rest, 8), p += 8, rest = (Half){rest[2], rest[3], rest[2], rest[3]};
    if (n & 1) __builtin_memcpy(p, &rest, 4);
}
#else
OUT_OF_LINE Words load_words(const void *p, i64 n) {
    Words x = {0};
    UNROLL for (int l = 0; l < VECTOR_BYTES / 4; l++) if (l < n) x[l] = ((const float *)p)[l];
    return x;
}

OUT_OF_LINE void store_words(void *p, i64 n, Words x) {
    UNROLL for (int l = 0; l < VECTOR_BYTES / 4; l++) if (l < n) ((float *)p)[l] = x[l];
}
#endif
