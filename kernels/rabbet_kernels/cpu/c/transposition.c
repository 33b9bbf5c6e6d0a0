/* A copy that is contiguous along one axis where it reads, and along another where it writes. */
#include "products.h"
#include "squares.h"

/* A last block takes in what would be left over, so that no block is less than a vector wide. */
INLINE i64 block_side(i64 first, i64 size) { return size - first < 2 * BLOCK_SIDE ? size - first : BLOCK_SIDE; }

KERNEL(transpose, TransposeArgs) {
    const i64 end = least(args->blocks, (task + 1) * args->blocks_per_task);
    for (i64 block = task * args->blocks_per_task; block < end; block++) {
        i64 item = block, start[3];
        const i64 i = take_piece(args->row_blocks, &item) * BLOCK_SIDE;
        const i64 j = take_piece(args->column_blocks, &item) * BLOCK_SIDE;
        batch_offsets(&args->batch, item, start);
        copy_transposed((T *)operands[1] + start[C] + j * args->target_stride + i, args->target_stride,
                        (const T *)operands[0] + start[A] + i * args->source_stride + j, args->source_stride,
                        block_side(i, args->rows), block_side(j, args->columns));
    }
    return 0;
}
