/* What the kernels that work along one axis share. Arrays are contiguous, hold T, and are seen as
   (outer, size, inner). */
#pragma once
#include "kernel.h"

typedef struct {
    i64 outer, size, inner;
    i64 count; /* of positions */
    i64 chunk; /* The work per task, in each kernel's own unit. */
} Layout;

INLINE void add_row(T *to, const T *from, i64 count) {
    typedef T Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));
    const i64 lanes = VECTOR_BYTES / sizeof(T);
    i64 j = 0;
    for (; j + lanes <= count; j += lanes) *(Vector *)(to + j) += *(const Vector *)(from + j);
    for (; j < count; j++) to[j] += from[j];
}
