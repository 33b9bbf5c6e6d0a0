/* Philox4x32-10, bit for bit as in reference/random.py. */
#include "kernel.h"

/* A word of each of several blocks, in the low half of a lane. The high half is never read. */
typedef __UINT64_TYPE__ PhiloxWords __attribute__((vector_size(VECTOR_BYTES)));
#define PHILOX_LANES (VECTOR_BYTES / 8)
#define CHAINS 3 /* Independent vectors, to fill the multiplier's latency. */

INLINE PhiloxWords widening_product(PhiloxWords a, PhiloxWords b) {
#if defined(__AVX2__) && (VECTOR_BYTES < 64 || defined(__AVX512F__)) /* GCC does not find this. */
    __asm__("vpmuludq %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return (a & 0xffffffff) * b;
#endif
}

KERNEL(random_bits, RandomBitsArgs) {
    const unsigned *key = (const unsigned *)operands[0];
    const i64 chunk = args->chunk, end = least((task + 1) * chunk, args->count);
    const PhiloxWords zero = {0};
    for (i64 start = task * chunk; start < end; start += 4 * PHILOX_LANES * CHAINS) {
        PhiloxWords a[CHAINS], b[CHAINS], c[CHAINS], d[CHAINS];
        UNROLL for (int i = 0; i < CHAINS; i++) {
            UNROLL for (int l = 0; l < PHILOX_LANES; l++) a[i][l] = i * PHILOX_LANES + l;
            a[i] += start / 4, b[i] = a[i] >> 32, c[i] = d[i] = zero;
        }
        for (unsigned round = 0, k0 = key[0], k1 = key[1]; round < 10; round++) {
            UNROLL for (int i = 0; i < CHAINS; i++) {
                const PhiloxWords first = widening_product(a[i], zero + 0xD2511F53u);
                const PhiloxWords second = widening_product(c[i], zero + 0xCD9E8D57u);
                a[i] = second >> 32 ^ b[i] ^ k0, c[i] = first >> 32 ^ d[i] ^ k1;
                b[i] = second, d[i] = first;
            }
            k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
        }
        __UINT64_TYPE__ pairs[CHAINS][PHILOX_LANES][2];
        UNROLL for (int i = 0; i < CHAINS; i++) {
            const PhiloxWords ab = (a[i] & 0xffffffff) | b[i] << 32, cd = (c[i] & 0xffffffff) | d[i] << 32;
            UNROLL for (int l = 0; l < PHILOX_LANES; l++) pairs[i][l][0] = ab[l], pairs[i][l][1] = cd[l];
        }
        unsigned *out = (unsigned *)operands[1] + start;
        if (end - start >= 4 * PHILOX_LANES * CHAINS) __builtin_memcpy(out, pairs, sizeof(pairs));
        else __builtin_memcpy(out, pairs, 4 * (end - start));
    }
    return 0;
}
