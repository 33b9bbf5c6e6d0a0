/* What every generated loop shares. Generated code covers the last two axes, a tile; the others
   are walked here, so one kernel serves every rank and size. */
#pragma once
#include "functions.h"
#include "subnormals.h"

/* Each operand has a row and a column stride, in elements. The strides of other axes count bytes. */
typedef void Tile(char *const *base, const i64 *row, const i64 *column, i64 rows, i64 columns);
/* Inlined beside the arrays of `run_tiles`, Clang 14 misaligns the wide vectors that it passes. */
#define TILE(name) \
    OUT_OF_LINE void name(char *const *base, const i64 *row, const i64 *column, i64 rows, i64 columns)

typedef struct {
    i64 operands, rank;
    i64 split_axis, chunk; /* A task covers `chunk` positions of that axis. */
    i64 rest[];            /* Sizes, each operand's stride per task, then strides axis by axis. */
} LoopLayout;

OUT_OF_LINE int run_tiles(Tile *tile, char *const *operands, const i64 *args, i64 task) {
    const LoopLayout *loop = (const LoopLayout *)args;
    const i64 count = loop->operands, rank = loop->rank;
    const i64 *task_strides = loop->rest + rank, *strides = task_strides + count;
    char *base[count];
    i64 sizes[rank], index[rank];
    for (i64 i = 0; i < count; i++) base[i] = operands[i] + task * task_strides[i];
    for (i64 axis = 0; axis < rank; axis++) sizes[axis] = loop->rest[axis], index[axis] = 0;
    sizes[loop->split_axis] = least(loop->chunk, sizes[loop->split_axis] - task * loop->chunk);

    for (const i64 *row = strides + (rank - 2) * count;;) {
        tile(base, row, row + count, sizes[rank - 2], sizes[rank - 1]);
        i64 axis = rank - 3;
        for (; axis >= 0 && index[axis] + 1 == sizes[axis]; index[axis--] = 0)
            for (i64 i = 0; i < count; i++) base[i] -= index[axis] * strides[axis * count + i];
        if (axis < 0) return 0;
        index[axis]++;
        for (i64 i = 0; i < count; i++) base[i] += strides[axis * count + i];
    }
}

OUT_OF_LINE int run_tiles_without(i64 bits, Tile *tile, char *const *operands, const i64 *args, i64 task) {
    const i64 mode = float_mode();
    set_float_mode(mode & ~bits);
    run_tiles(tile, operands, args, task);
    set_float_mode(mode);
    return 0;
}
