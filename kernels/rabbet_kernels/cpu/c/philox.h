/* Philox4x32-10, bit for bit as in reference/random.py. */
#pragma once
#include "kernel.h"

/* A word of each of several blocks, in the low half of a lane. The high half is never read. */
typedef __UINT64_TYPE__ PhiloxWords __attribute__((vector_size(VECTOR_BYTES)));
#define PHILOX_LANES (VECTOR_BYTES / 8)

INLINE PhiloxWords widening_product(PhiloxWords a, PhiloxWords b) {
#if defined(__AVX2__) && (VECTOR_BYTES < 64 || defined(__AVX512F__)) /* GCC does not find this. */
    __asm__("vpmuludq %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return (a & 0xffffffff) * b;
#endif
}

/* Turns the counters in `a` into the blocks' words a, b, c and d. Several independent vectors fill
   the multiplier's latency. */
INLINE void philox(const unsigned *key, const int chains, PhiloxWords *a, PhiloxWords *b, PhiloxWords *c,
                   PhiloxWords *d) {
    const PhiloxWords zero = {0};
    UNROLL for (int i = 0; i < chains; i++) b[i] = a[i] >> 32, c[i] = d[i] = zero;
    for (unsigned round = 0, k0 = key[0], k1 = key[1]; round < 10; round++) {
        UNROLL for (int i = 0; i < chains; i++) {
            const PhiloxWords first = widening_product(a[i], zero + 0xD2511F53u);
            const PhiloxWords second = widening_product(c[i], zero + 0xCD9E8D57u);
            a[i] = second >> 32 ^ b[i] ^ k0, c[i] = first >> 32 ^ d[i] ^ k1;
            b[i] = second, d[i] = first;
        }
        k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
    }
}
