/* Vectors of T, for the kernels that are compiled once for each element type. */
#pragma once
#include "tails.h"

typedef T Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));

/* These touch only the first `tail` lanes, unless that is 0. */
INLINE Vector load_vector(const T *p, i64 tail) {
    return tail ? (Vector)load_tail(p, tail) : *(const Vector *)p;
}

INLINE void store_vector(T *p, i64 tail, Vector x) {
    if (tail) store_tail(p, tail, x);
    else *(Vector *)p = x;
}

/* Keeps GCC from loading a vector anew for each use. */
#if defined(__AVX__) && (VECTOR_BYTES < 64 || defined(__AVX512F__))
#define in_register(x) ({ __typeof__(+(x)) kept = (x); __asm__("" : "+v"(kept)); kept; })
#else
#define in_register(x) (x)
#endif

/* The last vector of a row overlaps the one before it, and so stays within the row. */
#define EACH_VECTOR(c, length) \
    for (i64 next = 0, c; c = least(next, (length) - LANES), next < (length); next += LANES)
