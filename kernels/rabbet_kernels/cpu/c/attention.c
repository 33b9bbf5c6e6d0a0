/* Attention with a running softmax: each tile of keys rescales what the earlier ones have summed. */
#include "attention.h"

typedef struct {
    float peaks[QUERY_BLOCK], totals[QUERY_BLOCK];
    float *queries, *sums; /* Transposed. */
    Reach reach;
    int is_pending, may_skip, has_skipped, has_sums;
} __attribute__((aligned(VECTOR_BYTES))) QueryBlock;

/* Turns scores into powers. `kept` gets the factors by which earlier sums shrink. */
INLINE void exponentiate(QueryBlock *block, const Patch *patch, float *scores, float *kept) {
    EACH_QUERY_VECTOR(v, patch) {
        const float32_v before = CELL(block->peaks, 0, v);
        float32_v peak = before, other = at_least(before, CELL(scores, patch->high - 1, v)), total = {0};
        for (i64 j = patch->low, last = patch->high - 1; j < last; j += 2)
            peak = at_least(peak, CELL(scores, j, v)), other = at_least(other, CELL(scores, j + 1, v));
        CELL(block->peaks, 0, v) = peak = at_least(peak, other);
        peak = select(float32, peak == FLOAT(-INFINITE), FLOAT(0), peak); /* A later tile may be finite. */
        _Pragma("GCC unroll 4")
        EACH_KEY(j, patch) total += CELL(scores, j, v) = power_of(CELL(scores, j, v), peak);
        CELL(kept, 0, v) = power_of(before, peak);
        CELL(block->totals, 0, v) = CELL(block->totals, 0, v) * CELL(kept, 0, v) + total;
    }
}

/* Keys that are not seen were skipped on trust. Where they do count, the block is done again. */
INLINE void finish_block(const Head *head, QueryBlock *block, i64 query, i64 queries) {
    for (i64 i = 0; i < queries && block->has_skipped; i++)
        if (!outweighs_fill(head->args, block->peaks[i])) {
            block->may_skip = 0;
            return;
        }
    for (i64 i = 0; i < queries; i += LANES) FLOATS_AT(block->totals + i) = 1.0f / FLOATS_AT(block->totals + i);
    for (i64 i = 0; i < queries; i++) {
        float *statistics = ROW(float, head->rows[OF_STATISTICS], query + i);
        statistics[0] = block->peaks[i], statistics[1] = block->totals[i];
    }
    write_transposed(rows_from(head->rows[OF_OUTPUT], query), block->sums, queries, head->args->width, block->totals);
    block->is_pending = 0;
}

#define EACH_PENDING(block, query) \
    for (query = first, block = blocks; query < end; query += QUERY_BLOCK, block++) if (block->is_pending)

/* The queries from `first` to `end` share each copy of a tile. */
OUT_OF_LINE void attend(Head *head, i64 first, i64 end, float *scratch) {
    const AttentionArgs *args = head->args;
    const i64 depth = args->depth, width = args->width, tile = args->tile;
    float *keys = take_floats(&scratch, tile * padded(depth)), *values = take_floats(&scratch, tile * padded(width));
    float *scores = take_floats(&scratch, tile * QUERY_BLOCK), *spare = take_floats(&scratch, tile * QUERY_BLOCK);
    float *kept = take_floats(&scratch, QUERY_BLOCK);
    QueryBlock blocks[MAX_GROUP / QUERY_BLOCK + 1], *block = blocks;
    Patch patch;
    for (i64 query = first; query < end; query += QUERY_BLOCK, block++) {
        const i64 queries = least(QUERY_BLOCK, end - query);
        block->queries = take_floats(&scratch, padded(depth) * QUERY_BLOCK);
        block->sums = take_floats(&scratch, padded(width) * QUERY_BLOCK);
        read_transposed(block->queries, rows_from(head->rows[OF_QUERY], query), queries, depth, as_float(args->scale));
        block->reach = find_reach(head, query, queries);
        block->is_pending = 1, block->may_skip = block->reach.end_of_all > 0;
    }
    for (int is_pending = 1; is_pending;) {
        EACH_PENDING(block, patch.query) {
            fill_floats(block->peaks, QUERY_BLOCK, -INFINITE), fill_floats(block->totals, QUERY_BLOCK, 0);
            block->has_skipped = block->has_sums = 0;
        }
        int are_all_finite = 1;
        for (patch.key = 0; patch.key < args->keys; patch.key += tile) {
            patch.keys = least(tile, args->keys - patch.key);
            const int is_known = head->is_finite || !filled_keys(head, patch.key, patch.keys);
            const int is_finite = is_known || read_tile(values, head, OF_VALUE, patch.key, patch.keys);
            are_all_finite &= is_finite;
            int has_keys = 0;
            EACH_PENDING(block, patch.query) {
                patch.queries = least(QUERY_BLOCK, end - patch.query);
                const int has_work = find_seen(head, &patch, &block->reach, block->may_skip && is_finite);
                block->has_skipped |= !has_work || patch.high - patch.low < patch.keys;
                if (!has_work) continue;
                if (!has_keys++) {
                    read_tile(keys, head, OF_KEY, patch.key, patch.keys);
                    if (is_known) read_tile(values, head, OF_VALUE, patch.key, patch.keys);
                }
                find_scores(head, &patch, scores, block->queries, keys, spare, spare);
                exponentiate(block, &patch, scores, kept);
                if (head->rows[OF_SEED].first) find_kept(head, &patch);
                drop_weights(head, &patch, scores);
                multiply_small(block->sums, (LeftSide){values + patch.low * padded(width), 1, padded(width)}, scores + patch.low * QUERY_BLOCK,
                         QUERY_BLOCK, width, patch.queries, patch.high - patch.low, block->has_sums++ ? kept : 0);
            }
        }
        head->is_finite = are_all_finite, is_pending = 0;
        EACH_PENDING(block, patch.query) {
            finish_block(head, block, patch.query, least(QUERY_BLOCK, end - patch.query));
            is_pending |= block->is_pending;
        }
    }
}

KERNEL(attention, AttentionArgs) { return for_each_group(args, operands, task, scratch, attend); }
