/* Which elements are not zero, as a set of bits. */
#pragma once
#include "typed.h"

typedef __UINT64_TYPE__ Bits;

INLINE Bits nonzero_lanes(Vector x) {
#if defined(__AVX512F__) && VECTOR_BYTES == 64
    return __builtin_ia32_cmpps512_mask((Words)x, (Words){0}, 4 /* Unequal, or NaN. */, -1, 4 /* Usual rounding. */);
#elif defined(__AVX__) && VECTOR_BYTES == 32
    return __builtin_ia32_movmskps256((Words)(x != 0));
#else
    const __auto_type is_set = x != 0;
    Bits bits = 0;
    UNROLL for (int l = 0; l < LANES; l++) bits |= is_set[l] & 1 << l;
    return bits;
#endif
}

INLINE Bits lowest_bit(Bits bits) {
#ifdef __x86_64__ /* A compiler may choose `bsf`, which is slow on AMD's CPUs. Any that lacks this runs it as that. */
    __asm__("tzcnt %0, %0" : "+r"(bits) : : "cc");
    return bits;
#else
    return __builtin_ctzll(bits);
#endif
}
