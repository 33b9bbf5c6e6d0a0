/* What both passes of attention share (ir/attention.py). They work on a block of queries and a
   tile of keys at a time. Scores have a row for each key, and their vectors lie along the queries.
   So the softmax adds no lanes, keys and values are never transposed, and any head size will do. */
#pragma once
#include "attention_tiles.h"
#include "philox.h"

typedef __UINT64_TYPE__ KeySet; /* A bit for each key of a tile. */
typedef struct { uint32_v halves[2][QUERY_VECTORS]; } KeySets; /* One for each query of a block. */

/* One item of the batch. An operand that is not given has no `first`. */
typedef struct {
    const AttentionArgs *args;
    HeadRows rows[HEAD_OPERANDS];
    i64 first_draw;
    /* A weight of 0 makes NaN of what is not finite, so a tile is read even if it is to be skipped.
       This is set once a group has found all tiles finite. */
    int is_finite;
} Head;

/* A block of queries against a tile of keys, of which only those from `low` to `high` need work. */
typedef struct {
    i64 query, queries, key, keys, low, high;
    int is_masked;
    KeySets seen, kept;
} Patch;

INLINE float as_float(i64 bits) { return (union { int bits; float value; }){bits}.value; }

INLINE float *take_floats(float **scratch, i64 count) { return (*scratch += count) - count; }

INLINE void fill_floats(float *p, i64 count, float value) {
    for (i64 i = 0; i < count; i += LANES) FLOATS_AT(p + i) = FLOAT(value);
}

OUT_OF_LINE void find_head(Head *head, const AttentionArgs *args, char *const *operands, i64 item, i64 part) {
    const i64 axes = args->batch.count, *sizes = ITEMS(args->batch), *strides = ITEMS(args->strides);
    i64 offsets[HEAD_OPERANDS] = {0};
    for (i64 axis = axes - 1; axis >= 0; item /= sizes[axis--])
        for (int i = 0; i < HEAD_OPERANDS; i++) offsets[i] += item % sizes[axis] * strides[axis * HEAD_OPERANDS + i];
    for (int i = 0; i < HEAD_OPERANDS; i++) {
        const AttentionOperand *operand = ITEMS(args->operands) + i;
        char *first = operand->position < 0 ? 0 : operands[operand->position];
        head->rows[i] = (HeadRows){first && i != OF_SEED ? first + offsets[i] + part * operand->part_stride : first,
                                   operand->row_stride, operand->format};
    }
    head->args = args, head->first_draw = offsets[OF_SEED], head->is_finite = 0;
}

/* The parts of an item take its groups of queries in turn, so a causal mask leaves them like work. */
INLINE int for_each_group(const AttentionArgs *args, char *const *operands, i64 task, float *scratch,
                          void work(Head *, i64 first, i64 end, float *scratch)) {
    const i64 part = args->parts - 1 - task % args->parts, item = task / args->parts * args->items_per_task;
    for (i64 i = item; i < least(item + args->items_per_task, args->items); i++) {
        Head head;
        find_head(&head, args, operands, i, part);
        for (i64 first = part * args->group; first < args->queries; first += args->parts * args->group)
            work(&head, first, least(first + args->group, args->queries), scratch);
    }
    return 0;
}

INLINE KeySet keys_below(i64 count) { return count <= 0 ? 0 : count >= 64 ? ~0ull : (1ull << count) - 1; }

INLINE KeySet true_keys(HeadRows rows, i64 query, const Patch *patch) {
    const unsigned char *mask = ROW(unsigned char, rows, query) + patch->key;
    const i64 keys = patch->keys;
    KeySet set = 0, eight;
    i64 j = 0;
    for (; j + 8 <= keys; j += 8) { /* The product gathers a bit from each byte that is not 0. */
        __builtin_memcpy(&eight, mask + j, 8);
        eight = (eight | ((eight & 0x7f7f7f7f7f7f7f7f) + 0x7f7f7f7f7f7f7f7f)) & 0x8080808080808080;
        set |= eight * 0x0002040810204081 >> 56 << j;
    }
    for (; j < keys; j++) set |= (KeySet)(mask[j] != 0) << j;
    return set;
}

INLINE void set_keys(KeySets *sets, i64 query, KeySet set) {
    ((unsigned *)sets->halves[0])[query] = set, ((unsigned *)sets->halves[1])[query] = set >> 32;
}

INLINE bool_v has_key(const KeySets *sets, i64 v, i64 key) { return (sets->halves[key >> 5][v] & 1u << (key & 31)) != 0; }

INLINE i64 bound(const Head *head, int which, i64 query, i64 otherwise) {
    return head->rows[which].first ? *ROW(int, head->rows[which], query) : otherwise;
}

/* How many of a tile's `count` keys are in memory. */
INLINE i64 filled_keys(const Head *head, i64 key, i64 count) {
    return clamp(bound(head, OF_FILLED, 0, head->args->keys) - key, count + 1);
}

/* `count` keys or values as float32. Returns whether all are finite. */
OUT_OF_LINE int read_tile(float *to, const Head *head, int which, i64 key, i64 count) {
    const i64 columns = which == OF_KEY ? head->args->depth : head->args->width;
    const i64 rows = filled_keys(head, key, count);
    fill_floats(to + rows * padded(columns), (count - rows) * padded(columns), 0);
    return read_rows(to, rows_from(head->rows[which], key), rows, columns, 1);
}

/* The keys within the bounds of all queries of a block, and a range that holds those of any. */
typedef struct { i64 first_of_all, end_of_all, first_of_any, end_of_any; } Reach;

OUT_OF_LINE Reach find_reach(const Head *head, i64 first, i64 count) {
    const i64 keys = head->args->keys;
    Reach reach = {0, keys, keys, 0};
    for (i64 query = first; query < first + count; query++) {
        const i64 start = bound(head, OF_START, query, 0), stop = bound(head, OF_STOP, query, keys);
        reach = (Reach){greatest(reach.first_of_all, start), least(reach.end_of_all, stop),
                        least(reach.first_of_any, start), greatest(reach.end_of_any, stop)};
    }
    return reach;
}

INLINE KeySet keys_between(const Patch *patch, i64 first, i64 end) { return keys_below(end - patch->key) & ~keys_below(first - patch->key); }

/* Finds the keys that each query sees. Returns whether any needs work. */
OUT_OF_LINE int find_seen(const Head *head, Patch *patch, const Reach *reach, int may_skip) {
    const HeadRows *rows = head->rows;
    const KeySet whole = keys_below(patch->keys);
    const KeySet shared = rows[OF_KEY_MASK].first ? true_keys(rows[OF_KEY_MASK], 0, patch) : whole;
    const KeySet forced = rows[OF_FORCED].first ? true_keys(rows[OF_FORCED], 0, patch) : 0;
    KeySet by_any = whole, by_all = whole;
    if (may_skip && !forced && !(shared & keys_between(patch, reach->first_of_any, reach->end_of_any))) return 0;
    if ((shared & keys_between(patch, reach->first_of_all, reach->end_of_all)) != whole || rows[OF_MASK].first) {
        by_any = 0;
        for (i64 i = 0; i < patch->queries; i++) {
            const i64 query = patch->query + i;
            KeySet set = shared & keys_between(patch, bound(head, OF_START, query, 0), bound(head, OF_STOP, query, head->args->keys));
            if (set && rows[OF_MASK].first) set &= true_keys(rows[OF_MASK], query, patch);
            set |= forced;
            set_keys(&patch->seen, i, set), by_any |= set, by_all &= set;
        }
    }
    const KeySet needed = may_skip ? by_any : whole;
    if (!needed) return 0;
    patch->low = __builtin_ctzll(needed) / HEAD_PADDING * HEAD_PADDING;
    patch->high = least(padded(64 - __builtin_clzll(needed)), patch->keys);
    patch->is_masked = (keys_below(patch->high) & ~keys_below(patch->low) & ~by_all) != 0;
    return 1;
}

/* Draws the words that `random_bits` would have drawn for these weights. */
OUT_OF_LINE void find_kept(const Head *head, Patch *patch) {
    enum { DRAW_CHAINS = 4 };
    const HeadRows seed = head->rows[OF_SEED];
    const PhiloxWords zero = {0};
    const int is_aligned = (head->first_draw | seed.stride) % 4 == 0;
    const i64 blocks = (patch->high - patch->low + (is_aligned ? 3 : 6)) / 4;
    for (i64 i = 0; i < patch->queries; i += DRAW_CHAINS * PHILOX_LANES) {
        PhiloxWords first[DRAW_CHAINS], sets[DRAW_CHAINS] = {0}, a[DRAW_CHAINS], b[DRAW_CHAINS], c[DRAW_CHAINS], d[DRAW_CHAINS];
        for (int l = 0; l < DRAW_CHAINS * PHILOX_LANES; l++)
            ((KeySet *)first)[l] = head->first_draw + (patch->query + i + l) * seed.stride + patch->key + patch->low;
        for (i64 block = 0; block < blocks; block++) {
            UNROLL for (int n = 0; n < DRAW_CHAINS; n++) a[n] = (first[n] >> 2) + block;
            philox((const unsigned *)seed.first, DRAW_CHAINS, a, b, c, d);
            UNROLL for (int n = 0; n < DRAW_CHAINS; n++) {
                const PhiloxWords carry = zero + (KeySet)((1ll << 32) - head->args->threshold), skipped = first[n] & 3;
#define IS_KEPT(word) ((((word) & 0xffffffff) + carry) >> 32)
                const PhiloxWords four = IS_KEPT(a[n]) | IS_KEPT(b[n]) << 1 | IS_KEPT(c[n]) << 2 | IS_KEPT(d[n]) << 3;
                sets[n] |= block ? four << 1 << (4 * block - 1 - skipped) : four >> skipped;
            }
        }
        for (int l = 0; l < least(DRAW_CHAINS * PHILOX_LANES, patch->queries - i); l++)
            set_keys(&patch->kept, i + l, ((KeySet *)sets)[l] << patch->low);
    }
}

#define EACH_QUERY_VECTOR(v, patch) for (i64 v = 0, vectors = vectors_over((patch)->queries); v < vectors; v++)
#define EACH_KEY(j, patch) for (i64 j = (patch)->low, high = (patch)->high; j < high; j++)
#define CELL(tile, j, v) FLOATS_AT((tile) + (j) * QUERY_BLOCK + (v) * LANES)

/* exp(score - peak). As that is at most 1, and may be 0 where it would be subnormal, it takes half
   the steps of exp_float32. The change of base errs no more than the subtraction does. */
INLINE float32_v power_of(float32_v score, float32_v peak) {
    const float32_v x = at_least((score - peak) * 1.44269504f, FLOAT(-127)), shifted = x + SHIFTER;
    const float32_v rest = x - (shifted - SHIFTER);
    return scale_of(shifted) * POLYNOMIAL(rest, 0.00132647269f, 0.00967151266f, 0.0555073374f, 0.240222421f, 0.693146978f, 1);
}

/* What goes into the softmax. `spare` is a tile to work in, and `slopes` gets the cap's derivative. */
OUT_OF_LINE void find_scores(const Head *head, const Patch *patch, float *scores, const float *queries,
                             const float *keys, float *spare, float *slopes) {
    const AttentionArgs *args = head->args;
    const i64 low = patch->low, count = patch->high - low, stride = padded(args->depth);
    multiply_small(scores + low * QUERY_BLOCK, (LeftSide){keys + low * stride, stride, 1}, queries, QUERY_BLOCK, count, patch->queries, args->depth, 0);
    if (args->has_cap) {
        const float cap = as_float(args->cap);
        EACH_KEY(j, patch) EACH_QUERY_VECTOR(v, patch) {
            const float32_v curve = tanh_float32(CELL(scores, j, v));
            CELL(scores, j, v) = cap * curve, CELL(slopes, j, v) = cap * (1.0f - curve * curve);
        }
    }
    if (head->rows[OF_BIAS].first) {
        const HeadRows bias = {(char *)(ROW(float, head->rows[OF_BIAS], patch->query) + patch->key + low), head->rows[OF_BIAS].stride};
        if (bias.stride) {
            read_transposed(spare + low * QUERY_BLOCK, bias, patch->queries, count, 1);
            EACH_KEY(j, patch) EACH_QUERY_VECTOR(v, patch) CELL(scores, j, v) += CELL(spare, j, v);
        } else {
            EACH_QUERY_VECTOR(v, patch) EACH_KEY(j, patch) CELL(scores, j, v) += ROW(float, bias, 0)[j - low];
        }
    }
    if (patch->is_masked) {
        const float32_v fill = FLOAT(as_float(args->fill));
        EACH_QUERY_VECTOR(v, patch) EACH_KEY(j, patch)
            CELL(scores, j, v) = select(float32, has_key(&patch->seen, v, j), CELL(scores, j, v), fill);
    }
}

INLINE void keep_only(const Patch *patch, const KeySets *sets, float *tile, float scale) {
    EACH_QUERY_VECTOR(v, patch) EACH_KEY(j, patch)
        CELL(tile, j, v) = select(float32, has_key(sets, v, j), CELL(tile, j, v) * scale, FLOAT(0));
}

/* What happens to the weights after the softmax, and so also to their gradient before it. */
OUT_OF_LINE void drop_weights(const Head *head, const Patch *patch, float *tile) {
    if (head->args->zeroes_unseen && patch->is_masked) keep_only(patch, &patch->seen, tile, 1);
    if (head->rows[OF_SEED].first) keep_only(patch, &patch->kept, tile, as_float(head->args->kept_scale));
}

/* Whether a key that is not seen has a weight of exactly 0, next to this largest score. */
INLINE int outweighs_fill(const AttentionArgs *args, float peak) { return as_float(args->fill) - peak < -110; }
