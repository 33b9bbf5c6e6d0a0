/* Moving and multiplying the small matrices that attention keeps in its scratch memory. Their rows
   are aligned and padded to whole vectors, and their row counts are padded to HEAD_PADDING. */
#pragma once
#include "functions.h"
#include "halves.h"
#include "squares.h"

#define QUERY_VECTORS (VECTOR_REGISTERS > 16 ? 4 : 3) /* Four rows of these fill most registers. */
#define QUERY_BLOCK (QUERY_VECTORS * LANES)
#define ROWS_FETCHED_AHEAD 32 /* A long cache of keys comes from memory. */
#define FLOATS_AT(p) (*(float32_v *)(p))

/* The rows of an operand, for one item of the batch. */
typedef struct { char *first; i64 stride, format; } HeadRows;
#define ROW(type, rows, i) ((type *)((rows).first + (i) * (rows).stride))
INLINE HeadRows rows_from(HeadRows rows, i64 i) { return (HeadRows){ROW(char, rows, i), rows.stride, rows.format}; }

INLINE i64 padded(i64 n) { return (n + HEAD_PADDING - 1) / HEAD_PADDING * HEAD_PADDING; }
INLINE i64 vectors_over(i64 n) { return (n + LANES - 1) / LANES; }

INLINE float32_v load_in_row(HeadRows rows, i64 i, i64 j, i64 columns) {
    return load_up_to(ROW(char, rows, i), j, columns - j, rows.format);
}

INLINE void store_in_row(HeadRows rows, i64 i, i64 j, i64 columns, float32_v x) {
    store_up_to(ROW(char, rows, i), j, columns - j, rows.format, x);
}

INLINE int is_any(bool_v x) {
    int any = 0;
    UNROLL for (int l = 0; l < LANES; l++) any |= x[l];
    return any != 0;
}

/* block[j][i] = scale * from[i][j]. The last row is repeated to fill a vector. */
OUT_OF_LINE void read_transposed(float *block, HeadRows from, i64 rows, i64 columns, float scale) {
    for (i64 i = 0; i < rows; i += LANES)
        for (i64 j = 0; j < columns; j += LANES) {
            float32_v x[LANES];
            if (i + LANES <= rows && j + LANES <= columns && from.format == PLAIN)
                UNROLL for (int l = 0; l < LANES; l++) x[l] = load_float32(ROW(float, from, i + l) + j);
            else
                for (int l = 0; l < LANES; l++) x[l] = load_in_row(from, least(i + l, rows - 1), j, columns);
            transpose_square(x);
            UNROLL for (int l = 0; l < LANES; l++) FLOATS_AT(block + (j + l) * QUERY_BLOCK + i) = x[l] * scale;
        }
}

/* to[i][j] = scales[i] * block[j][i] */
OUT_OF_LINE void write_transposed(HeadRows to, const float *block, i64 rows, i64 columns, const float *scales) {
    for (i64 i = 0; i < rows; i += LANES)
        for (i64 j = 0; j < columns; j += LANES) {
            float32_v x[LANES];
            UNROLL for (int l = 0; l < LANES; l++) x[l] = FLOATS_AT(block + (j + l) * QUERY_BLOCK + i) * FLOATS_AT(scales + i);
            transpose_square(x);
            if (i + LANES <= rows && j + LANES <= columns && to.format == PLAIN)
                UNROLL for (int l = 0; l < LANES; l++) store_float32(ROW(float, to, i + l) + j, x[l]);
            else
                for (int l = 0; l < least(LANES, rows - i); l++) store_in_row(to, i + l, j, columns, x[l]);
        }
}

/* to[i][j] = scale * from[i][j]. Returns whether all are finite. */
INLINE int read_rows_as(const int format, float *to, HeadRows from, i64 rows, i64 columns, float scale) {
    bool_v faults = {0};
    for (i64 i = 0; i < rows; i++, to += padded(columns))
        for (i64 j = 0; j < columns; j += LANES) {
            __builtin_prefetch(ROW(char, from, i + ROWS_FETCHED_AHEAD) + j * (format == PLAIN ? 4 : 2));
            const float32_v x = load_up_to(ROW(char, from, i), j, columns - j, format) * scale;
            FLOATS_AT(to + j) = x, faults |= (bool_v)(x - x);
        }
    return !is_any(faults);
}

OUT_OF_LINE int read_rows(float *to, HeadRows from, i64 rows, i64 columns, float scale) {
    if (from.format == BFLOAT16) return read_rows_as(BFLOAT16, to, from, rows, columns, scale);
    if (from.format == FLOAT16) return read_rows_as(FLOAT16, to, from, rows, columns, scale);
    return read_rows_as(PLAIN, to, from, rows, columns, scale);
}

OUT_OF_LINE void write_rows(HeadRows to, const float *from, i64 rows, i64 columns, int accumulate) {
    for (i64 i = 0; i < rows; i++, from += padded(columns))
        for (i64 j = 0; j < columns; j += LANES)
            store_in_row(to, i, j, columns, accumulate ? FLOATS_AT(from + j) + load_in_row(to, i, j, columns) : FLOATS_AT(from + j));
}

/* The left side of a product, whose elements are broadcast one by one. */
typedef struct { const float *first; i64 row_stride, depth_stride; } LeftSide;

INLINE void multiply_strip(float *c, LeftSide a, const float *b, i64 stride, i64 rows, const int vectors, i64 depth,
                           const float *kept) {
    const int height = 2 * vectors <= QUERY_VECTORS ? 8 : 4;
    for (i64 row = 0; row < rows; row += height, c += height * stride) {
        float32_v sums[8][QUERY_VECTORS];
        UNROLL for (int i = 0; i < height; i++) UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = FLOAT(0);
        const float *left = a.first + row * a.row_stride, *right = b;
        for (i64 k = 0; k < depth; k++, left += a.depth_stride, right += stride) {
            float32_v read[QUERY_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) read[v] = in_register(FLOATS_AT(right + v * LANES));
            UNROLL for (int i = 0; i < height; i++)
                UNROLL for (int v = 0; v < vectors; v++) sums[i][v] += left[i * a.row_stride] * read[v];
        }
        if (kept)
            UNROLL for (int i = 0; i < height; i++)
                UNROLL for (int v = 0; v < vectors; v++) sums[i][v] += FLOATS_AT(c + i * stride + v * LANES) * FLOATS_AT(kept + v * LANES);
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int v = 0; v < vectors; v++) FLOATS_AT(c + i * stride + v * LANES) = sums[i][v];
    }
}

/* c = a @ b, plus c times `kept` if that is given, which has a factor for each of QUERY_BLOCK columns.
   The rows of both b and c lie `stride` apart. */
OUT_OF_LINE void multiply_small(float *c, LeftSide a, const float *b, i64 stride, i64 rows, i64 columns, i64 depth,
                          const float *kept) {
    for (i64 j = 0; j < columns; j += QUERY_BLOCK) {
        const i64 vectors = vectors_over(columns - j);
        if (vectors >= QUERY_VECTORS) multiply_strip(c + j, a, b + j, stride, rows, QUERY_VECTORS, depth, kept);
        else if (vectors == 1) multiply_strip(c + j, a, b + j, stride, rows, 1, depth, kept);
        else if (vectors == 2) multiply_strip(c + j, a, b + j, stride, rows, 2, depth, kept);
        else multiply_strip(c + j, a, b + j, stride, rows, 3, depth, kept);
    }
}
