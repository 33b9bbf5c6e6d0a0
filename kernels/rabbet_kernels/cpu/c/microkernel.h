/* The innermost loop of every product whose vectors lie along the columns: matrices, convolution
   and Winograd's planes. A tile of `rows` by `vectors` sums stays in registers, given that both
   numbers are known at compile time. */
#pragma once
#include "typed.h"

#define MAX_TILE_ROWS 16 /* A tile that is one vector wide may have more than TILE_ROWS. */
#define MAX_TILE_VECTORS 12 /* And one that is one row high, more than TILE_VECTORS. */
#define TILE_COLUMNS (TILE_VECTORS * LANES)
/* Whether prepared weights lie in panels of one vector, so that a tile reads several of those. */
#define SPLITS_PANELS (PANEL_BYTES < TILE_VECTORS * VECTOR_BYTES)
typedef Vector TileSums[MAX_TILE_ROWS][MAX_TILE_VECTORS];

/* A kernel that has several depths in each T brings its own arithmetic. */
#ifndef MULTIPLY_ADD
#define MULTIPLY_ADD(sums, a, b) ((sums) + (a) * (b))
#define FIRST_SUMS(panel) ((Vector){0})
#endif

/* Where an operand's rows or depths lie. Inlining leaves only the code for the kind in use. */
typedef struct { int is_listed; const i64 *list; i64 stride; } Offsets;
INLINE Offsets listed(const i64 *list) { return (Offsets){1, list, 0}; }
INLINE Offsets strided(i64 stride) { return (Offsets){0, 0, stride}; }
INLINE i64 offset_at(Offsets offsets, i64 i) { return offsets.is_listed ? offsets.list[i] : i * offsets.stride; }

/* Memory that a later tile needs, and that this one fetches meanwhile, `step` bytes at each depth. */
typedef struct { const char *at; i64 step; } Lookahead;

/* A product's panels stay in the L2 cache, and each tile fetches its own from there, so many bytes
   ahead. That gains nothing with AVX-512. Winograd's planes, which are not listed, are nearer. */
#define PANEL_AHEAD (VECTOR_BYTES == 32 ? 4 * CACHE_LINE : 0)

/* The tile's vectors from `first` up to `vectors`. */
INLINE void multiply_vectors(TileSums sums, const int rows, const int first, const int vectors, i64 depth, const T *a,
                             Offsets a_rows, Offsets a_depths, const T *b, i64 b_stride, i64 vector_stride,
                             const int fetches, Lookahead ahead, T *copy) {
    const T *row[MAX_TILE_ROWS];
    UNROLL for (int i = 0; i < rows; i++) {
        row[i] = a + offset_at(a_rows, i);
        if (a_rows.is_listed) __asm__("" : "+r"(row[i])); /* Keeps GCC from redoing that sum at every depth. */
        UNROLL for (int v = first; v < vectors; v++) sums[i][v] = FIRST_SUMS(b + v * LANES);
    }
#define ADD_PRODUCTS(a_element) do {                                                                \
    if (PANEL_AHEAD && a_depths.is_listed) __builtin_prefetch((const char *)b + PANEL_AHEAD);       \
    if (fetches) __builtin_prefetch(ahead.at, 0, 2);                                                \
    UNROLL for (int f = 1; f < fetches; f++)                                                        \
        __builtin_prefetch(ahead.at + (SPLITS_PANELS ? f * vector_stride * (i64)sizeof(T) : ahead.step / 2), 0, 2); \
    ahead.at += ahead.step;                                                                         \
    Vector read[MAX_TILE_VECTORS];                                                                  \
    UNROLL for (int v = first; v < vectors; v++) {                                                  \
        read[v] = *(const Vector *)(b + v * vector_stride);                                         \
        if (rows > 1) read[v] = in_register(read[v]);                                               \
    }                                                                                               \
    UNROLL for (int i = 0; i < rows; i++)                                                           \
        UNROLL for (int v = first; v < vectors; v++) sums[i][v] = MULTIPLY_ADD(sums[i][v], a_element, read[v]);\
} while (0)
    if (a_depths.is_listed) {
        _Pragma("GCC unroll 2")
        for (const i64 *k = a_depths.list, *end = k + depth; k < end; k++, b += b_stride) {
            const i64 at = *k;
            ADD_PRODUCTS(row[i][at]);
            if (copy) __builtin_memcpy(copy, a + at, rows * sizeof(T)), copy += rows;
        }
    } else {
        for (i64 k = 0; k < depth; k++, a += a_depths.stride, b += b_stride) ADD_PRODUCTS(a[offset_at(a_rows, i)]);
    }
#undef ADD_PRODUCTS
}

/* sums[row][column] = the sum over depth of a[row, depth] * b[depth][column]. At each depth there
   are so many `fetches`, 0 to 2, from `ahead`. Each is good for a step of a cache line. If panels are
   split, there may be one for each vector.
   Given a `copy`, a transposed a with listed depths also goes there, a depth at a time.
   A tile that is too wide for the registers takes two passes. */
INLINE void multiply_tile(TileSums sums, const int rows, const int vectors, i64 depth, const T *a,
                          Offsets a_rows, Offsets a_depths, const T *b, i64 b_stride, i64 vector_stride,
                          const int fetches, Lookahead ahead, T *copy) {
    const int at_once = vectors < VECTOR_REGISTERS / 8 ? vectors : VECTOR_REGISTERS / 8;
    multiply_vectors(sums, rows, 0, at_once, depth, a, a_rows, a_depths, b, b_stride, vector_stride, fetches, ahead, copy);
    if (at_once < vectors)
        multiply_vectors(sums, rows, at_once, vectors, depth, a, a_rows, a_depths, b, b_stride, vector_stride, 0, ahead, copy);
}

/* Adds the first `wanted` rows of c to the sums. The last vector of a row has only `tail` lanes,
   unless that is 0. */
INLINE void add_to_tile(TileSums sums, const int rows, const int vectors, i64 wanted, i64 tail,
                        const T *c, Offsets c_rows) {
    const int last = vectors - 1; /* Within the loops, its branch makes Clang keep the sums in memory. */
    UNROLL for (int i = 0; i < rows; i++) {
        if (i >= wanted) continue;
        const T *from = c + offset_at(c_rows, i);
        UNROLL for (int v = 0; v < last; v++) sums[i][v] += ((const Vector *)from)[v];
        sums[i][last] += load_vector(from + last * LANES, tail);
    }
}

/* Stores those rows in c, or adds them to it. */
INLINE void store_tile(TileSums sums, const int rows, const int vectors, i64 wanted, i64 tail,
                       T *c, Offsets c_rows, int accumulate) {
    const int last = vectors - 1;
    if (accumulate) add_to_tile(sums, rows, vectors, wanted, tail, c, c_rows);
    UNROLL for (int i = 0; i < rows; i++) {
        if (i >= wanted) continue;
        T *to = c + offset_at(c_rows, i);
        UNROLL for (int v = 0; v < last; v++) ((Vector *)to)[v] = sums[i][v];
        store_vector(to + last * LANES, tail, sums[i][last]);
    }
}
