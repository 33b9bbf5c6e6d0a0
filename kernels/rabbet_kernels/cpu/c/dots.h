/* The instructions that add several products to each 32-bit lane. Those of integers are exact.
   They are spelled in assembly, since each compiler has its own names for their builtins. */
#pragma once
#include "kernel.h"

/* Aligned as a kernel's Vector is, or GCC moves each sum through the stack between the two types. */
typedef int Dots __attribute__((vector_size(VECTOR_BYTES), aligned(4)));

/* Each lane of x and y holds two int16. */
INLINE Dots dot_pairs(Dots sums, Dots x, Dots y) {
#if (VECTOR_BYTES == 64 && defined(__AVX512BW__)) || (VECTOR_BYTES <= 32 && defined(__AVX2__))
    Dots products; /* In one statement, or GCC does all multiplications first and spills them. */
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(x), "v"(y));
    return sums;
#elif VECTOR_BYTES == 16 && defined(__SSE2__)
    __asm__("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(sums), "+x"(x) : "x"(y));
    return sums;
#elif VECTOR_BYTES == 16 && defined(__aarch64__)
    Dots low, high;
    __asm__("smull %0.4s, %2.4h, %3.4h\n\tsmull2 %1.4s, %2.8h, %3.8h\n\taddp %0.4s, %0.4s, %1.4s"
            : "=&w"(low), "=w"(high) : "w"(x), "w"(y));
    return sums + low;
#else
    return sums + (x << 16 >> 16) * (y << 16 >> 16) + (x >> 16) * (y >> 16);
#endif
}

/* Each lane of y holds four int8, and each of x four int8 plus QUAD_BIAS. That is 128 for VNNI,
   which takes x as unsigned. It is not defined if the CPU has no such instruction. */
#if defined(QUAD_BIAS) /* A test stands in for the instruction. */
#elif defined(__AVX512VNNI__) && (VECTOR_BYTES == 64 || defined(__AVX512VL__))
#define QUAD_BIAS 128
#define ADD_QUADS(sums, x, y) __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(y))
#elif defined(__AVXVNNI__) && VECTOR_BYTES <= 32
#define QUAD_BIAS 128
#define ADD_QUADS(sums, x, y) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(x), "x"(y))
#elif defined(__ARM_FEATURE_DOTPROD) && VECTOR_BYTES == 16
#define QUAD_BIAS 0
#define ADD_QUADS(sums, x, y) __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(y))
#endif

#ifdef QUAD_BIAS
INLINE Dots dot_quads(Dots sums, Dots x, Dots y) {
    ADD_QUADS(sums, x, y);
    return sums;
}
#endif

/* Each lane of x and y holds two bfloat16. Only a CPU with AVX512-BF16 can run the widest form.
   The others let any CPU test the code around it. */
typedef float FloatDots __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
INLINE FloatDots dot_bfloat16_pairs(FloatDots sums, Dots x, Dots y) {
#if VECTOR_BYTES == 64 && defined(__AVX512F__)
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(x), "v"(y));
    return sums;
#else
    return sums + (FloatDots)(x & ~0xffff) * (FloatDots)(y & ~0xffff) + (FloatDots)(x << 16) * (FloatDots)(y << 16);
#endif
}

/* Compilers take several instructions for each of these. */
#if (VECTOR_BYTES == 64 && defined(__AVX512BW__)) || (VECTOR_BYTES == 32 && defined(__AVX2__))
#define EXTEND_BYTES(instruction, Wide, p, count) \
    ({ Dots wide; __asm__(instruction " %1, %0" : "=v"(wide) : "m"(*(const char (*)[count])(p))); wide; })
#else
#define EXTEND_BYTES(instruction, Wide, p, count) ({                                \
    Wide __attribute__((vector_size(VECTOR_BYTES))) wide;                           \
    UNROLL for (int l = 0; l < count; l++) wide[l] = ((const signed char *)(p))[l]; \
    (Dots)wide; })
#endif

/* One int8 for each lane, and two. */
INLINE Dots load_signed_bytes(const char *p) { return EXTEND_BYTES("vpmovsxbd", int, p, VECTOR_BYTES / 4); }
INLINE Dots load_bytes_as_pairs(const char *p) { return EXTEND_BYTES("vpmovsxbw", short, p, VECTOR_BYTES / 2); }
