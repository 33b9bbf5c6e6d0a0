/* The vocabulary of expressions.py, on vectors. Every value has LANES lanes whatever its dtype.
   For a dtype T: T_s is an element in memory, T_packed is LANES of them, T_v is a value in
   registers, and T_mask is the integer vector as wide as T_v. */
#pragma once
#include "tails.h"

#define VECTOR(type) __attribute__((vector_size(LANES * sizeof(type))))

#define DECLARE(T, stored, lane, mask)                                      \
    typedef stored T##_s;                                                   \
    typedef lane T##_lane;                                                  \
    typedef stored T##_packed VECTOR(stored) __attribute__((aligned(1)));   \
    typedef lane T##_v VECTOR(lane);                                        \
    typedef mask T##_mask VECTOR(mask);
#define DECLARE_PLAIN(T, type, mask)                                        \
    DECLARE(T, type, type, mask)                                            \
    INLINE T##_v decode_##T(T##_packed x) { return x; }                     \
    INLINE T##_packed encode_##T(T##_v x) { return x; }

DECLARE_PLAIN(float32, float, int)
DECLARE_PLAIN(int8, signed char, signed char)
DECLARE_PLAIN(int16, short, short)
DECLARE_PLAIN(int32, int, int)
DECLARE_PLAIN(uint8, unsigned char, signed char)
DECLARE_PLAIN(uint16, unsigned short, short)
DECLARE_PLAIN(uint32, unsigned, int)
DECLARE(bool, unsigned char, int, int) /* In registers, true is all ones. */
DECLARE(float16, unsigned short, float, int)
DECLARE(bfloat16, unsigned short, float, int)
#ifdef PAIR_ATTRIBUTES /* For the types that take two registers. */
#undef VECTOR
#define VECTOR(type) __attribute__((vector_size(LANES * sizeof(type)), PAIR_ATTRIBUTES))
#endif
DECLARE_PLAIN(float64, double, i64)
DECLARE_PLAIN(int64, i64, i64)
DECLARE_PLAIN(uint64, __UINT64_TYPE__, i64)

#define INFINITE __builtin_inf()
/* GCC vectorizes a change of width only in steps of two, and one to or from float only at 32 bits. */
#define STEP(is_needed, T, x) __builtin_choose_expr(is_needed, __builtin_convertvector(x, T##_v), x)
#define RESIZE(Type, x) ({                                                          \
    const __auto_type given = (x);                                                  \
    enum { FROM = sizeof given[0], TO = sizeof(Type) / LANES };                     \
    const __auto_type raised = STEP(FROM == 1 && TO > 2, int16, given);             \
    const __auto_type word = STEP((FROM > 2) != (TO > 2), int32, raised);           \
    __builtin_convertvector(STEP(FROM > 2 && TO == 1, int16, word), Type); })
#define convert(T, x) RESIZE(T##_v, x)
#define test(comparison) convert(bool, comparison)
#define constant(T, x) ((T##_lane)(x) - (T##_v){0}) /* Adding 0 would lose the sign of -0.0. */
#define select(T, condition, a, b) select_##T(condition, a, b)
#define round_to(T, x) round_to_##T(x)
#define round_result(T, x) round_result_##T(x)
#define LANEWISE(type, lane_value) \
    ({ type lanes; UNROLL for (int l = 0; l < LANES; l++) lanes[l] = lane_value; lanes; })

#define DEFINE_SELECT(T)                                                        \
    INLINE T##_v select_##T(bool_v condition, T##_v a, T##_v b) {               \
        T##_mask mask = RESIZE(T##_mask, condition);                            \
        return (T##_v)(((T##_mask)a & mask) | ((T##_mask)b & ~mask));           \
    }
#define EACH_DTYPE(F)                                                                   \
    F(bool) F(float16) F(bfloat16) F(float32) F(float64) F(int8) F(int16) F(int32)      \
    F(int64) F(uint8) F(uint16) F(uint32) F(uint64)
EACH_DTYPE(DEFINE_SELECT)

INLINE bool_v decode_bool(bool_packed x) { return LANEWISE(int32_v, x[l]) != 0; }
INLINE bool_packed encode_bool(bool_v x) { return convert(uint8, x & 1); }

/* Between 16 bits in memory and the low half of each lane, whose high half is 0. Compilers take
   several instructions for each. */
#if defined(__AVX2__) && (VECTOR_BYTES == 32 || (VECTOR_BYTES == 64 && defined(__AVX512F__)))
#define IS_WIDE_X86
#endif
INLINE uint32_v widen_halves(uint16_packed x) {
#ifdef IS_WIDE_X86
    uint32_v wide;
    __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "v"(x));
    return wide;
#else
    return LANEWISE(uint32_v, x[l]);
#endif
}

INLINE uint16_packed narrow_halves(uint32_v x) {
#if defined(IS_WIDE_X86) && VECTOR_BYTES == 32
    uint16_v narrow;
    __asm__("vextracti128 $1, %1, %0\n\tvpackusdw %0, %x1, %0" : "=&x"(narrow) : "x"(x));
    return narrow;
#else
    return convert(uint16, x);
#endif
}

INLINE float32_v decode_bfloat16(bfloat16_packed x) { return (float32_v)(widen_halves(x) << 16); }

/* To the nearest, or the even one of two. A NaN stays one only if its low half is zero. */
INLINE float32_v round_result_bfloat16(float32_v x) {
#if defined(IS_WIDE_X86) && VECTOR_BYTES == 32
    /* A tie leaves a low half of 0. Any other saturates the mask, which then keeps the last bit. */
    uint32_v raised = (uint32_v)x + 0x8000, mask;
    __asm__("vpaddusw %2, %1, %0" : "=x"(mask) : "x"(raised << 16), "xm"(constant(uint32, 0xfffe0000)));
    return (float32_v)(raised & mask);
#else
    return (float32_v)(((uint32_v)x + 0x7fff + ((uint32_v)x >> 16 & 1)) & 0xffff0000);
#endif
}

INLINE float32_v round_to_bfloat16(float32_v x) {
    const float32_v nearest = round_result_bfloat16(x), nan = constant(float32, __builtin_nanf(""));
#if defined(IS_WIDE_X86) && VECTOR_BYTES == 32
    return __builtin_ia32_blendvps256(nearest, nan, (float32_v)(x != x));
#else
    return select(float32, x != x, nan, nearest);
#endif
}

INLINE bfloat16_packed encode_bfloat16(float32_v x) {
#if defined(ONLY_WITH_BFLOAT16) && defined(IS_WIDE_X86) && VECTOR_BYTES == 64
    uint16_v narrow;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(x));
    return narrow;
#else
    return narrow_halves((uint32_v)round_to_bfloat16(x) >> 16);
#endif
}

#if defined(IS_WIDE_X86) && defined(__F16C__)
#define DECODE_FLOAT16(to, from) __asm__("vcvtph2ps %1, %0" : "=v"(to) : "v"(from))
#define ENCODE_FLOAT16(to, from) __asm__("vcvtps2ph $0, %1, %0" : "=v"(to) : "v"(from))
#elif defined(__aarch64__) && VECTOR_BYTES == 16
#define DECODE_FLOAT16(to, from) __asm__("fcvtl %0.4s, %1.4h" : "=w"(to) : "w"(from))
#define ENCODE_FLOAT16(to, from) __asm__("fcvtn %0.4h, %1.4s" : "=w"(to) : "w"(from))
#endif

#ifdef DECODE_FLOAT16
INLINE float32_v decode_float16(float16_packed x) {
    float32_v wide;
    DECODE_FLOAT16(wide, x);
    return wide;
}

INLINE float16_packed encode_float16(float32_v x) {
    uint16_v narrow;
    ENCODE_FLOAT16(narrow, x);
    return narrow;
}
#else
#define HALF_REBIAS ((127 - 15) << 23)

INLINE float32_v decode_float16(float16_packed x) {
    int32_v bits = LANEWISE(int32_v, x[l]), magnitude = bits & 0x7fff;
    int32_v normal = (magnitude << 13) + HALF_REBIAS;
    int32_v subnormal = (int32_v)(convert(float32, magnitude) * 0x1p-24f);
    int32_v result = select(int32, magnitude < 0x400, subnormal, normal);
    return (float32_v)(result | ((magnitude >= 0x7c00) & 0x7f800000) | (bits & 0x8000) << 16);
}

INLINE float16_packed encode_float16(float32_v x) {
    int32_v bits = (int32_v)x, magnitude = bits & 0x7fffffff;
    int32_v normal = (magnitude - HALF_REBIAS + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* Next to 0.5, floats are spaced as float16's subnormals are, so the adder does the rounding. */
    int32_v subnormal = (int32_v)((float32_v)magnitude + 0.5f) - 0x3f000000;
    int32_v result = select(int32, magnitude < HALF_REBIAS + (1 << 23), subnormal, normal);
    result = select(int32, result > 0x7c00, constant(int32, 0x7c00), result);
    return convert(uint16, result | ((x != x) & 0x200) | (bits >> 16 & 0x8000));
}
#endif

INLINE float32_v round_to_float16(float32_v x) { return decode_float16(encode_float16(x)); }
#define round_result_float16 round_to_float16

/* Inlined after a reduction of bools, it keeps Clang 14 from ever finishing. */
#ifdef __wasm__
#define APART_IN_WASM OUT_OF_LINE
#else
#define APART_IN_WASM INLINE
#endif

/* `gather` and `scatter` serve strided operands and the last, partial vector of a row. */
#define DEFINE_ACCESS(T)                                                                        \
    INLINE T##_v load_##T(const T##_s *p) { return decode_##T(*(const T##_packed *)p); }        \
    INLINE T##_v splat_##T(const T##_s *p) { return decode_##T(*p - (T##_packed){0}); }         \
    INLINE void store_##T(T##_s *p, T##_v x) { *(T##_packed *)p = encode_##T(x); }              \
    APART_IN_WASM void store_first_##T(T##_s *p, T##_v x) { *p = encode_##T(x)[0]; }            \
    OUT_OF_LINE T##_v gather_##T(const T##_s *p, i64 stride, i64 count) {                       \
        if (count >= LANES) return decode_##T(LANEWISE(T##_packed, p[l * stride]));             \
        return decode_##T(LANEWISE(T##_packed, p[least(l, count - 1) * stride]));               \
    }                                                                                           \
    OUT_OF_LINE void scatter_##T(T##_s *p, i64 stride, i64 count, T##_v x) {                    \
        T##_packed packed = encode_##T(x);                                                      \
        UNROLL for (int l = 0; l < LANES; l++) if (l < count) p[l * stride] = packed[l];        \
    }
EACH_DTYPE(DEFINE_ACCESS)

/* For a value that is one already, and so needs no rounding. */
INLINE void store_exact_bfloat16(bfloat16_s *p, float32_v x) { *(bfloat16_packed *)p = narrow_halves((uint32_v)x >> 16); }

INLINE bool_v lanes_below(i64 count) { return LANEWISE(int32_v, l) < (int)count; }
