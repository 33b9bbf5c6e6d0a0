/* A pointwise loop that a kernel runs on each block of its result, while that is in cache. */
#pragma once
#include "kernel.h"

/* What follows a kernel's own operands: the loop's function or else 0, and the loop's operands. */
typedef char *const *Epilogue;

#define EPILOGUE(name) void name(char *const *operands, i64 first_row, i64 first_column, i64 rows, i64 columns)
typedef EPILOGUE(EpilogueFunction);

INLINE int has_epilogue(Epilogue epilogue) { return epilogue[0] != 0; }

/* The result counts as a matrix. Each element must be in one block, which the kernel is done with. */
INLINE void run_epilogue(Epilogue epilogue, i64 first_row, i64 first_column, i64 rows, i64 columns) {
    if (has_epilogue(epilogue)) ((EpilogueFunction *)epilogue[0])(epilogue + 1, first_row, first_column, rows, columns);
}
