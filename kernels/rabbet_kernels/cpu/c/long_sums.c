/* The cumsum and scatter_add of indexing.c, for sums so long that a total of type T would drift. */
#include "axis.h"

#define CUMSUM_COLUMNS 512

/* Adds a row to its totals, and rounds those into `sums` if there are any. */
INLINE void add_to_totals(double *totals, const T *from, i64 count, T *sums) {
    typedef T HalfVector __attribute__((vector_size(VECTOR_BYTES / 2), aligned(sizeof(T))));
    typedef double Wide __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(double))));
    const i64 lanes = VECTOR_BYTES / sizeof(double);
    i64 j = 0;
    for (; j + lanes <= count; j += lanes) {
        const Wide total = *(Wide *)(totals + j) += __builtin_convertvector(*(const HalfVector *)(from + j), Wide);
        if (sums) *(HalfVector *)(sums + j) = __builtin_convertvector(total, HalfVector);
    }
    for (; j < count; j++) {
        totals[j] += from[j];
        if (sums) sums[j] = totals[j];
    }
}

KERNEL(long_cumsum, AlongAxisArgs) {
    const AlongAxisArgs s = *args;
    for (i64 outer = task * s.chunk; outer < least((task + 1) * s.chunk, s.outer); outer++) {
        const T *x = (const T *)operands[0] + outer * s.size * s.inner;
        T *sums = (T *)operands[1] + outer * s.size * s.inner;
        double total = -0.0, totals[CUMSUM_COLUMNS];
        for (i64 i = 0; s.inner == 1 && i < s.size; i++) sums[i] = total += x[i];
        for (i64 first = 0; s.inner > 1 && first < s.inner; first += CUMSUM_COLUMNS) {
            const i64 columns = least(CUMSUM_COLUMNS, s.inner - first);
            for (i64 j = 0; j < columns; j++) totals[j] = -0.0;
            for (i64 at = first; at < s.size * s.inner; at += s.inner) add_to_totals(totals, x + at, columns, sums + at);
        }
    }
    return 0;
}

/* Counts a row's updates, until another row takes the bucket. A row that has had `busy` of them keeps
   it, and gets totals of its own. So the extra memory follows the updates, and not the table. */
typedef struct { i64 row, updates; double *totals; } Bucket;
#define MAX_BUCKETS (1 << 15)
_Static_assert(MAX_BUCKETS * sizeof(Bucket) <= SCRATCH_BYTES, "the buckets must fit a thread's scratch");

/* The fourth operand has count / busy rows of totals for each task. */
KERNEL(long_scatter_add, LongScatterArgs) {
    const LookupArgs s = args->lookup;
    const i64 busy = args->busy;
    const i64 *positions = (const i64 *)operands[0];
    Bucket *buckets = scratch;
    i64 mask = 1;
    while (mask + 1 < least(least(s.size, s.count), MAX_BUCKETS)) mask += mask + 1;
    for (i64 outer = task * s.chunk; outer < least((task + 1) * s.chunk, s.outer); outer++) {
        const T *from = (const T *)operands[1] + outer * s.count * s.inner;
        T *table = (T *)operands[2] + outer * s.size * s.inner;
        double *spare = (double *)operands[3] + task * (s.count / busy) * s.inner;
        __builtin_memset(buckets, 0, (mask + 1) * sizeof(Bucket));
        for (i64 i = 0; i < s.count; i++, from += s.inner) {
            const i64 row = clamp(positions[i], s.size);
            /* Rows that are a power of two apart must not share a bucket. */
            Bucket *bucket = buckets + (row + ((row & ~mask) * 0x9E3779B97F4A7C15u >> 48) & mask);
            if (bucket->row == row && bucket->totals) {
                add_to_totals(bucket->totals, from, s.inner, 0);
                continue;
            }
            add_row(table + row * s.inner, from, s.inner);
            if (bucket->totals) continue;
            bucket->updates = bucket->row == row ? bucket->updates + 1 : 1, bucket->row = row;
            if (bucket->updates == busy)
                bucket->totals = __builtin_memset(spare, 0, s.inner * sizeof(double)), spare += s.inner;
        }
        for (const Bucket *bucket = buckets; bucket <= buckets + mask; bucket++)
            for (i64 j = 0; bucket->totals && j < s.inner; j++) table[bucket->row * s.inner + j] += bucket->totals[j];
    }
    return 0;
}
