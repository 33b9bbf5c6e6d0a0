/* Attention for very few queries, as in decoding. It has the running softmax of attention.c, but its
   vectors lie along a head, and in the scores along the keys. */
#include "attention.h"

typedef struct { float peak, total, *query, *sums; } Query;

/* A query's products with LANES keys. Each round adds the halves of two vectors into one. */
INLINE float32_v dots_with_keys(const float *query, const float *keys, i64 depth) {
    Vector x[LANES] = {0};
    for (i64 d = 0; d < depth; d += LANES) {
        const float32_v factor = FLOATS_AT(query + d);
        UNROLL for (int l = 0; l < LANES; l++) x[l] += factor * FLOATS_AT(keys + l * padded(depth) + d);
    }
    UNROLL for (int round = 1; round <= __builtin_ctz(LANES); round++)
        UNROLL for (int l = 0; l < LANES / 2; l++)
            if (l < LANES >> round) x[l] = zip(x[l], x[l + (LANES >> round)], 0) + zip(x[l], x[l + (LANES >> round)], LANES / 2);
    return x[0];
}

INLINE bool_v seen_lanes(const Patch *patch, i64 query, i64 key) {
    const unsigned set = ((const unsigned *)patch->seen.halves[key >> 5])[query] >> (key & 31);
    return (LANEWISE(uint32_v, 1u << l) & set) != 0;
}

#define EACH_KEY_VECTOR(j, patch) for (i64 j = (patch)->low; j < (patch)->high; j += LANES)

/* Fills `weights` with the powers of the scores. Returns the factor by which earlier sums shrink. */
INLINE float weigh(const Head *head, const Patch *patch, i64 i, Query *query, const float *keys, float *weights) {
    const AttentionArgs *args = head->args;
    float32_v peaks = FLOAT(query->peak), totals = {0};
    EACH_KEY_VECTOR(j, patch) {
        float32_v score = dots_with_keys(query->query, keys + j * padded(args->depth), args->depth);
        if (args->has_cap) score = as_float(args->cap) * tanh_float32(score);
        if (head->rows[OF_BIAS].first) score += load_in_row(head->rows[OF_BIAS], i, patch->key + j, patch->key + patch->high);
        if (patch->is_masked) score = select(float32, seen_lanes(patch, i, j), score, FLOAT(as_float(args->fill)));
        FLOATS_AT(weights + j) = score = select(float32, lanes_below(patch->high - j), score, FLOAT(-INFINITE));
        peaks = at_least(peaks, score);
    }
    const float before = query->peak;
    UNROLL for (int l = 0; l < LANES; l++) query->peak = peaks[l] > query->peak ? peaks[l] : query->peak;
    const float32_v peak = FLOAT(query->peak == -INFINITE ? 0 : query->peak); /* A later tile may be finite. */
    EACH_KEY_VECTOR(j, patch) {
        const float32_v power = power_of(FLOATS_AT(weights + j), peak);
        const int zeroes = args->zeroes_unseen && patch->is_masked;
        totals += power, FLOATS_AT(weights + j) = zeroes ? select(float32, seen_lanes(patch, i, j), power, FLOAT(0)) : power;
    }
    const float kept = power_of(FLOAT(before), peak)[0];
    query->total *= kept;
    UNROLL for (int l = 0; l < LANES; l++) query->total += totals[l];
    return kept;
}

/* Adds the weighted values to the sums from `column` on, in strips of so many vectors while they last. */
INLINE i64 add_values(float *sums, const Patch *patch, const float *weights, const float *values, i64 width, float kept,
                      i64 column, const int vectors) {
    for (; column + (vectors - 1) * LANES < width; column += vectors * LANES) {
        float32_v strip[8] = {0};
        EACH_KEY(j, patch)
            UNROLL for (int v = 0; v < vectors; v++) strip[v] += weights[j] * FLOATS_AT(values + j * padded(width) + column + v * LANES);
        UNROLL for (int v = 0; v < vectors; v++)
            FLOATS_AT(sums + column + v * LANES) = FLOATS_AT(sums + column + v * LANES) * kept + strip[v];
    }
    return column;
}

/* Returns whether it has skipped keys that no query sees. */
INLINE int sweep_keys(const Head *head, Query *queries, float *scratch, int may_skip) {
    const AttentionArgs *args = head->args;
    const i64 width = args->width, tile = args->tile;
    float *keys = take_floats(&scratch, tile * padded(args->depth)), *values = take_floats(&scratch, tile * padded(width));
    float *weights = take_floats(&scratch, tile);
    for (Query *query = queries; query < queries + args->queries; query++)
        query->peak = -INFINITE, query->total = 0, fill_floats(query->sums, width, 0);
    int has_skipped = 0;
    const Reach reach = find_reach(head, 0, args->queries);
    Patch patch;
    for (patch.query = patch.key = 0, patch.queries = args->queries; patch.key < args->keys; patch.key += tile) {
        patch.keys = least(tile, args->keys - patch.key);
        const i64 read = least(padded(filled_keys(head, patch.key, patch.keys)), patch.keys);
        const int is_finite = !read || read_tile(values, head, OF_VALUE, patch.key, read);
        const int has_work = find_seen(head, &patch, &reach, may_skip && is_finite);
        has_skipped |= !has_work || patch.high - patch.low < patch.keys;
        if (!has_work) continue;
        if (patch.high > read) read_tile(values, head, OF_VALUE, patch.key, patch.high);
        read_tile(keys + patch.low * padded(args->depth), head, OF_KEY, patch.key + patch.low, patch.high - patch.low);
        for (i64 i = 0; i < args->queries; i++) {
            const float kept = weigh(head, &patch, i, queries + i, keys, weights);
            i64 column = add_values(queries[i].sums, &patch, weights, values, width, kept, 0, 8);
            column = add_values(queries[i].sums, &patch, weights, values, width, kept, column, 4);
            add_values(queries[i].sums, &patch, weights, values, width, kept, column, 1);
        }
    }
    return has_skipped;
}

OUT_OF_LINE void attend_few(Head *head, i64 first, i64 count, float *scratch) {
    const AttentionArgs *args = head->args;
    Query queries[QUERY_BLOCK];
    for (i64 i = 0; i < count; i++) {
        queries[i].query = take_floats(&scratch, padded(args->depth));
        queries[i].sums = take_floats(&scratch, padded(args->width));
        read_rows(queries[i].query, rows_from(head->rows[OF_QUERY], i), 1, args->depth, as_float(args->scale));
    }
    /* Keys that are not seen are skipped on trust. Where they do count, all is done again. */
    for (int may_skip = 1; sweep_keys(head, queries, scratch, may_skip);) {
        for (i64 i = 0; i < count; i++) may_skip &= outweighs_fill(args, queries[i].peak);
        if (may_skip) break;
    }
    for (i64 i = 0; i < count; i++)
        for (i64 j = 0; j < args->width; j += LANES)
            store_in_row(head->rows[OF_OUTPUT], i, j, args->width, FLOATS_AT(queries[i].sums + j) * (1 / queries[i].total));
}

KERNEL(attention_few, AttentionArgs) { return for_each_group(args, operands, task, scratch, attend_few); }
