/* The stages as an epilogue's function, for a kernel that has stored its block already. */
#include "stages.h"

INLINE void stage_tile(const Stages *stages, T *result, i64 stride, i64 row, i64 column, const int rows, const int vectors, i64 tail) {
    TileSums sums;
    const i64 offset = row * stride + column;
    EACH_SUM sums[i][v] = load_vector(result + offset + i * stride + v * LANES, v + 1 < vectors ? 0 : tail);
    run_stages(stages, sums, rows, vectors, tail, column, offset, strided(stride));
    store_tile(sums, rows, vectors, rows, tail, result + offset, strided(stride), 0);
}

INLINE void stage_rows(const Stages *stages, T *result, i64 stride, i64 row, i64 column, i64 end, const int rows) {
    const int vectors = rows == 1 ? ROW_VECTORS : 2;
    for (; column + vectors * LANES <= end; column += vectors * LANES) stage_tile(stages, result, stride, row, column, rows, vectors, 0);
    for (; column < end; column += LANES) stage_tile(stages, result, stride, row, column, rows, 1, least(end - column, LANES) % LANES);
}

PREBUILT_EPILOGUE(staged_epilogue) {
    const Epilogue epilogue = operands - EPILOGUE_OPERANDS;
    const i64 *words = (const i64 *)epilogue[EPILOGUE_STAGES], end = first_row + rows;
    const Stages stages = stages_of(epilogue);
    T *result = (T *)operands[words[RESULT_POSITION]];
    i64 row = first_row;
    for (; row + 4 <= end; row += 4) stage_rows(&stages, result, words[ROW_STRIDE], row, first_column, first_column + columns, 4);
    for (; row < end; row++) stage_rows(&stages, result, words[ROW_STRIDE], row, first_column, first_column + columns, 1);
}
