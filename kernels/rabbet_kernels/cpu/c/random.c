/* Philox4x32-10, bit for bit as in reference/random.py. */
#include "kernel.h"

/* Blocks advance side by side in arrays, a form that compilers turn into widening multiplies. */
#define BLOCKS 64

KERNEL(random_bits) {
    const unsigned *key = (const unsigned *)operands[0];
    const i64 chunk = args[1], end = least((task + 1) * chunk, args[0]);
    for (i64 start = task * chunk; start < end; start += 4 * BLOCKS) {
        unsigned a[BLOCKS], b[BLOCKS], c[BLOCKS], d[BLOCKS], words[4 * BLOCKS];
        for (int i = 0; i < BLOCKS; i++)
            a[i] = (unsigned)(start / 4) + i, b[i] = start / 4 >> 32, c[i] = d[i] = 0;
        for (unsigned round = 0, k0 = key[0], k1 = key[1]; round < 10; round++) {
            for (int i = 0; i < BLOCKS; i++) {
                const unsigned low_a = a[i] * 0xD2511F53u, low_c = c[i] * 0xCD9E8D57u;
                const unsigned high_a = (__UINT64_TYPE__)a[i] * 0xD2511F53u >> 32;
                const unsigned high_c = (__UINT64_TYPE__)c[i] * 0xCD9E8D57u >> 32;
                a[i] = high_c ^ b[i] ^ k0, c[i] = high_a ^ d[i] ^ k1;
                b[i] = low_c, d[i] = low_a;
            }
            k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
        }
        for (int i = 0; i < BLOCKS; i++)
            words[4 * i] = a[i], words[4 * i + 1] = b[i], words[4 * i + 2] = c[i], words[4 * i + 3] = d[i];
        __builtin_memcpy((unsigned *)operands[1] + start, words, 4 * least(4 * BLOCKS, end - start));
    }
    return 0;
}
