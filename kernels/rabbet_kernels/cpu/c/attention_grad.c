/* The gradients of attention, from weights that are computed again patch by patch. A task has whole
   queries, and its own sums for the keys and values, so the order of every sum is fixed. */
#include "attention.h"

typedef struct {
    float peaks[QUERY_BLOCK], inverses[QUERY_BLOCK];
    float means[QUERY_BLOCK]; /* Of the weights' gradients, under the weights. */
    float *queries, *upstream, *query_grad; /* Transposed. */
    float *query_rows, *upstream_rows;
    Reach reach;
    int may_skip, has_sums;
} __attribute__((aligned(VECTOR_BYTES))) GradientBlock;

typedef struct {
    float *keys, *values, *key_grad, *value_grad, *weights, *grads, *slopes, *ones, *scales;
} GradientTiles;

/* Returns whether its keys and values are finite. */
OUT_OF_LINE int start_tile(const Head *head, const GradientTiles *tiles, const Patch *patch) {
    const AttentionArgs *args = head->args;
    fill_floats(tiles->key_grad, padded(patch->keys) * padded(args->depth), 0);
    fill_floats(tiles->value_grad, padded(patch->keys) * padded(args->width), 0);
    return read_rows(tiles->keys, rows_from(head->rows[OF_KEY], patch->key), patch->keys, args->depth, 1) &
           read_rows(tiles->values, rows_from(head->rows[OF_VALUE], patch->key), patch->keys, args->width, 1);
}

/* The scores, in `weights`, and the gradient of the softmax's output. */
OUT_OF_LINE void start_patch(const Head *head, const GradientTiles *tiles, const GradientBlock *block, Patch *patch) {
    const i64 width = head->args->width, low = patch->low;
    find_scores(head, patch, tiles->weights, block->queries, tiles->keys, tiles->grads, tiles->slopes);
    multiply_small(tiles->grads + low * QUERY_BLOCK, (LeftSide){tiles->values + low * padded(width), padded(width), 1}, block->upstream,
             QUERY_BLOCK, patch->high - low, patch->queries, width, 0);
    if (head->rows[OF_SEED].first) find_kept(head, patch);
    drop_weights(head, patch, tiles->grads);
}

INLINE float32_v weight(float32_v score, float32_v peak, float32_v inverse) { return power_of(score, peak) * inverse; }

/* A mean is also the output times its gradient, which is far less work, but only if that is finite. */
OUT_OF_LINE void find_means(const Head *head, const GradientTiles *tiles, GradientBlock *block, Patch *patch) {
    const i64 width = head->args->width;
    float *outputs = block->query_grad;
    bool_v faults = {0};
    read_transposed(outputs, rows_from(head->rows[OF_OUTPUT], patch->query), patch->queries, width, 1);
    EACH_QUERY_VECTOR(v, patch) {
        float32_v mean = {0};
        for (i64 j = 0; j < width; j++) mean += CELL(outputs, j, v) * CELL(block->upstream, j, v);
        CELL(block->means, 0, v) = mean, faults |= mean - mean != 0;
    }
    if (!is_any(faults)) return;
    block->may_skip = 0;
    fill_floats(block->means, QUERY_BLOCK, 0);
    for (patch->key = 0; patch->key < head->args->keys; patch->key += head->args->tile) {
        patch->keys = least(head->args->tile, head->args->keys - patch->key);
        start_tile(head, tiles, patch), find_seen(head, patch, &block->reach, 0), start_patch(head, tiles, block, patch);
        EACH_QUERY_VECTOR(v, patch) EACH_KEY(j, patch)
            CELL(block->means, 0, v) += CELL(tiles->grads, j, v) *
                weight(CELL(tiles->weights, j, v), CELL(block->peaks, 0, v), CELL(block->inverses, 0, v));
    }
}

INLINE void start_block(const Head *head, const GradientTiles *tiles, GradientBlock *block, Patch *patch, float **scratch) {
    const AttentionArgs *args = head->args;
    const i64 depth = args->depth, width = args->width, count = patch->queries;
    const HeadRows queries = rows_from(head->rows[OF_QUERY], patch->query), upstream = rows_from(head->rows[OF_UPSTREAM], patch->query);
    block->queries = take_floats(scratch, padded(depth) * QUERY_BLOCK), block->query_rows = take_floats(scratch, padded(depth) * QUERY_BLOCK);
    block->upstream = take_floats(scratch, padded(width) * QUERY_BLOCK), block->upstream_rows = take_floats(scratch, padded(width) * QUERY_BLOCK);
    block->query_grad = take_floats(scratch, padded(greatest(depth, width)) * QUERY_BLOCK);
    block->may_skip = read_rows(block->query_rows, queries, count, depth, as_float(args->scale)) &
                      read_rows(block->upstream_rows, upstream, count, width, 1) & !head->rows[OF_SCORE_GRAD].first;
    block->has_sums = 0, block->reach = find_reach(head, patch->query, count);
    read_transposed(block->queries, queries, count, depth, as_float(args->scale));
    read_transposed(block->upstream, upstream, count, width, 1);
    for (i64 i = 0; i < vectors_over(count) * LANES; i++) {
        const float *statistics = ROW(float, head->rows[OF_STATISTICS], patch->query + least(i, count - 1));
        block->peaks[i] = statistics[0], block->inverses[i] = statistics[1];
        block->may_skip &= outweighs_fill(args, statistics[0]);
    }
    find_means(head, tiles, block, patch);
}

INLINE void add_patch(const Head *head, const GradientTiles *tiles, GradientBlock *block, Patch *patch) {
    const AttentionArgs *args = head->args;
    const i64 depth = args->depth, width = args->width, low = patch->low, count = patch->high - low;
    float *weights = tiles->weights, *grads = tiles->grads;
    start_patch(head, tiles, block, patch);
    EACH_QUERY_VECTOR(v, patch) {
        const float32_v peak = CELL(block->peaks, 0, v), inverse = CELL(block->inverses, 0, v), mean = CELL(block->means, 0, v);
        _Pragma("GCC unroll 4")
        EACH_KEY(j, patch) {
            const float32_v share = weight(CELL(weights, j, v), peak, inverse);
            CELL(weights, j, v) = share, CELL(grads, j, v) = share * (CELL(grads, j, v) - mean);
        }
    }
    drop_weights(head, patch, weights);
    if (patch->is_masked) keep_only(patch, &patch->seen, grads, 1);
    if (head->rows[OF_SCORE_GRAD].first) {
        const HeadRows to = {(char *)(ROW(float, head->rows[OF_SCORE_GRAD], patch->query) + patch->key), head->rows[OF_SCORE_GRAD].stride};
        write_transposed(to, grads, patch->queries, patch->keys, tiles->ones);
    }
    if (args->has_cap) EACH_KEY(j, patch) EACH_QUERY_VECTOR(v, patch) CELL(grads, j, v) *= CELL(tiles->slopes, j, v);

    weights += low * QUERY_BLOCK, grads += low * QUERY_BLOCK;
    multiply_small(block->query_grad, (LeftSide){tiles->keys + low * padded(depth), 1, padded(depth)}, grads, QUERY_BLOCK, depth,
             patch->queries, count, block->has_sums++ ? tiles->ones : 0);
    multiply_small(tiles->key_grad + low * padded(depth), (LeftSide){grads, QUERY_BLOCK, 1}, block->query_rows, padded(depth), count, depth,
             patch->queries, tiles->ones);
    multiply_small(tiles->value_grad + low * padded(width), (LeftSide){weights, QUERY_BLOCK, 1}, block->upstream_rows, padded(width), count,
             width, patch->queries, tiles->ones);
}

#define EACH_GRADIENT_BLOCK(block, patch)                                                                  \
    for (patch.query = first, block = blocks; (patch.queries = least(QUERY_BLOCK, end - patch.query)) > 0; \
         patch.query += QUERY_BLOCK, block++)

/* The queries from `first` to `end`. A task's first group stores its terms for the keys and values. */
OUT_OF_LINE void pull_back(Head *head, i64 first, i64 end, float *scratch) {
    const AttentionArgs *args = head->args;
    const i64 depth = args->depth, width = args->width, tile = args->tile;
    GradientTiles tiles;
    tiles.keys = take_floats(&scratch, tile * padded(depth)), tiles.key_grad = take_floats(&scratch, tile * padded(depth));
    tiles.values = take_floats(&scratch, tile * padded(width)), tiles.value_grad = take_floats(&scratch, tile * padded(width));
    tiles.weights = take_floats(&scratch, tile * QUERY_BLOCK), tiles.grads = take_floats(&scratch, tile * QUERY_BLOCK);
    tiles.slopes = take_floats(&scratch, tile * QUERY_BLOCK);
    fill_floats(tiles.ones = take_floats(&scratch, QUERY_BLOCK), QUERY_BLOCK, 1);
    fill_floats(tiles.scales = take_floats(&scratch, QUERY_BLOCK), QUERY_BLOCK, as_float(args->scale));
    GradientBlock blocks[MAX_GROUP / QUERY_BLOCK + 1], *block;
    Patch patch;
    EACH_GRADIENT_BLOCK(block, patch) start_block(head, &tiles, block, &patch, &scratch);
    const int accumulate = first >= args->parts * args->group;
    int are_all_finite = 1;
    for (patch.key = 0; patch.key < args->keys; patch.key += tile) {
        patch.keys = least(tile, args->keys - patch.key);
        int is_started = !head->is_finite;
        const int is_finite = head->is_finite || start_tile(head, &tiles, &patch);
        are_all_finite &= is_finite;
        EACH_GRADIENT_BLOCK(block, patch) {
            if (!find_seen(head, &patch, &block->reach, block->may_skip && is_finite)) continue;
            if (!is_started++) start_tile(head, &tiles, &patch);
            add_patch(head, &tiles, block, &patch);
        }
        if (!is_started) continue;
        write_rows(rows_from(head->rows[OF_KEY_GRAD], patch.key), tiles.key_grad, patch.keys, depth, accumulate);
        write_rows(rows_from(head->rows[OF_VALUE_GRAD], patch.key), tiles.value_grad, patch.keys, width, accumulate);
    }
    head->is_finite = are_all_finite;
    EACH_GRADIENT_BLOCK(block, patch)
        write_transposed(rows_from(head->rows[OF_QUERY_GRAD], patch.query), block->query_grad, patch.queries, depth, tiles.scales);
}

KERNEL(attention_grad, AttentionArgs) { return for_each_group(args, operands, task, scratch, pull_back); }
