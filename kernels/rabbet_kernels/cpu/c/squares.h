/* Transposing a square of LANES vectors in registers. */
#pragma once
#include "typed.h"

/* The lanes of both, in turn, from lane `first` on. */
INLINE Vector zip(Vector a, Vector b, const int first) {
#ifdef __clang__
    Vector zipped;
    UNROLL for (int l = 0; l < LANES; l++) zipped[l] = (l % 2 ? b : a)[first + l / 2];
    return zipped;
#else
    __typeof__(a == b) lanes;
    UNROLL for (int l = 0; l < LANES; l++) lanes[l] = l % 2 * LANES + first + l / 2;
    return __builtin_shuffle(a, b, lanes);
#endif
}

/* Shuffles up to 16 vectors like a deck of cards. Each round rotates the bits of an element's position. */
INLINE void riffle(Vector *x, const int count, const int rounds) {
    UNROLL for (int round = 0; round < rounds; round++) {
        Vector y[16];
        UNROLL for (int i = 0; i < count / 2; i++) {
            y[2 * i] = zip(x[i], x[i + count / 2], 0);
            y[2 * i + 1] = zip(x[i], x[i + count / 2], LANES / 2);
        }
        UNROLL for (int i = 0; i < count; i++) x[i] = y[i];
    }
}

INLINE void transpose_square(Vector x[LANES]) { riffle(x, LANES, __builtin_ctz(LANES)); }

/* to[j][i] = from[i][j]. */
INLINE void copy_square_transposed(T *to, i64 to_stride, const T *from, i64 from_stride) {
    Vector x[LANES];
    UNROLL for (int i = 0; i < LANES; i++, from += from_stride) x[i] = *(const Vector *)from;
    transpose_square(x);
    UNROLL for (int j = 0; j < LANES; j++, to += to_stride) *(Vector *)to = x[j];
}

/* The same for at least LANES rows and columns. The last square of each overlaps the one before. */
OUT_OF_LINE void copy_transposed(T *to, i64 to_stride, const T *from, i64 from_stride, i64 rows, i64 columns) {
    for (i64 down = 0; down < rows; down += LANES)
        for (i64 across = 0; across < columns; across += LANES) {
            const i64 i = least(down, rows - LANES), j = least(across, columns - LANES);
            copy_square_transposed(to + j * to_stride + i, to_stride, from + i * from_stride + j, from_stride);
        }
}
