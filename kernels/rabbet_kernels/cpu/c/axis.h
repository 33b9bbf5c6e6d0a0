/* What the kernels that work along one axis share. Arrays are contiguous, hold T, and are seen as
   (outer, size, inner). */
#pragma once
#include "typed.h"

INLINE void add_row(T *to, const T *from, i64 count) {
    typedef T Short __attribute__((vector_size(16), aligned(sizeof(T))));
    const i64 few = sizeof(Short) / sizeof(T);
    i64 j = 0;
    for (; j + LANES <= count; j += LANES) *(Vector *)(to + j) += *(const Vector *)(from + j);
    for (; j + few <= count; j += few) *(Short *)(to + j) += *(const Short *)(from + j);
    for (; j < count; j++) to[j] += from[j];
}
