/* A pointwise loop that a kernel runs on each block of its result, while that is in cache. */
#pragma once
#include "kernel.h"

/* What follows a kernel's own operands: 0, or else the loop's function, the same loop as stages (see
   stages.h) or else 0, the same loop as bytecode (see interpreter.c), and the loop's operands. */
typedef char *const *Epilogue;
enum { EPILOGUE_FUNCTION, EPILOGUE_STAGES, EPILOGUE_BYTECODE, EPILOGUE_OPERANDS };

#define EPILOGUE(name) void name(char *const *operands, i64 first_row, i64 first_column, i64 rows, i64 columns)
#define PREBUILT_EPILOGUE(name) LINKAGE EPILOGUE(EXPORTED(name))
typedef EPILOGUE(EpilogueFunction);

INLINE int has_epilogue(Epilogue epilogue) { return epilogue[EPILOGUE_FUNCTION] != 0; }

/* The result counts as a matrix. Each element must be in one block, which the kernel is done with. */
INLINE void run_epilogue(Epilogue epilogue, i64 first_row, i64 first_column, i64 rows, i64 columns) {
    EpilogueFunction *function = (EpilogueFunction *)epilogue[EPILOGUE_FUNCTION];
    if (function) function(epilogue + EPILOGUE_OPERANDS, first_row, first_column, rows, columns);
}
