/* An epilogue so plain that a tile takes it in registers, before its sums are stored. Each stage
   rounds as it would in a loop. stages.py finds them, for results of float only. */
#pragma once
#include "clamps.h"
#include "epilogue.h"
#include "microkernel.h"

/* Each stage's operand, or 0 if it is left out. A fixed order is quicker than a list to go through. */
typedef struct { int are_used; const T *operands[STAGE_COUNT]; } Stages;

/* A kernel that uses these does not call the epilogue's function. */
INLINE Stages stages_of(Epilogue epilogue) {
    const i64 *positions = has_epilogue(epilogue) ? (const i64 *)epilogue[EPILOGUE_STAGES] : 0;
    Stages stages = {positions != 0};
    for (int i = 0; positions && i < STAGE_COUNT; i++)
        if (positions[i] >= 0) stages.operands[i] = (const T *)epilogue[EPILOGUE_OPERANDS + positions[i]];
    return stages;
}

#define EACH_SUM UNROLL for (int i = 0; i < rows; i++) UNROLL for (int v = 0; v < vectors; v++)

INLINE void rectify_tile(TileSums sums, const int rows, const int vectors, const T *top) {
    EACH_SUM sums[i][v] = (Vector)at_least((Words)sums[i][v], (Words){0});
    if (*top != __builtin_inff()) EACH_SUM sums[i][v] = (Vector)at_most((Words)sums[i][v], (Words)(*top - (Vector){0}));
}

/* The tile starts at `column`, and its rows lie at `offset` plus `c_rows` in the result. */
INLINE void run_stages(const Stages *stages, TileSums sums, const int rows, const int vectors, i64 tail,
                       i64 column, i64 offset, Offsets c_rows) {
    if (!T_IS_FLOAT || !stages->are_used) return;
    const T *from;
#define PER_COLUMN(stage, op)                                                              \
    if ((from = stages->operands[stage])) UNROLL for (int v = 0; v < vectors; v++) {       \
        const Vector x = load_vector(from + column + v * LANES, v + 1 < vectors ? 0 : tail); \
        UNROLL for (int i = 0; i < rows; i++) sums[i][v] op x;                             \
    }
    PER_COLUMN(BIAS, +=)
    if ((from = stages->operands[FIRST_RECTIFIER])) rectify_tile(sums, rows, vectors, from);
    PER_COLUMN(MEAN, -=) PER_COLUMN(SCALE, *=) PER_COLUMN(OFFSET, +=)
    if ((from = stages->operands[RESIDUAL])) add_to_tile(sums, rows, vectors, rows, tail, from + offset, c_rows);
    if ((from = stages->operands[LAST_RECTIFIER])) rectify_tile(sums, rows, vectors, from);
#undef PER_COLUMN
}
