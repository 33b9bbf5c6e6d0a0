/* The `math` macro of expressions.py. The float32 functions that networks lean on are written
   for vectors and are within 4 ulp; the rest call libm lane by lane. The polynomials are
   weighted least-squares fits on Chebyshev nodes. */
#pragma once
#include "clamps.h"
#include "vectors.h"

#define math(T, name, ...) name##_##T(__VA_ARGS__)

#define UNARY(T, name, scalar) \
    static inline T##_v name##_##T(T##_v x) { return LANEWISE(T##_v, scalar(x[l])); }
#define BINARY(T, name, scalar) \
    static inline T##_v name##_##T(T##_v x, T##_v y) { return LANEWISE(T##_v, scalar(x[l], y[l])); }
#define DOUBLE(ARITY, name) ARITY(float64, name, __builtin_##name)
#define BOTH(ARITY, name) DOUBLE(ARITY, name) ARITY(float32, name, __builtin_##name##f)

DOUBLE(UNARY, exp) DOUBLE(UNARY, log) DOUBLE(UNARY, tanh) DOUBLE(UNARY, erf) DOUBLE(UNARY, fabs)
BOTH(UNARY, sqrt) BOTH(UNARY, floor) BOTH(UNARY, ceil) BOTH(UNARY, rint)
DOUBLE(UNARY, expm1) DOUBLE(UNARY, log1p) BOTH(UNARY, sinh) BOTH(UNARY, cosh)
DOUBLE(UNARY, sin) DOUBLE(UNARY, cos) BOTH(UNARY, tan)
BOTH(UNARY, asin) BOTH(UNARY, acos) BOTH(UNARY, atan)
BOTH(BINARY, pow) BOTH(BINARY, fmod) BOTH(BINARY, atan2)

OUT_OF_LINE i64 unsigned_power(i64 base, __UINT64_TYPE__ exponent) {
    i64 result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return result;
}

OUT_OF_LINE i64 signed_power(i64 base, i64 exponent) {
    return exponent >= 0 || base == 1 || base == -1 ? unsigned_power(base, exponent) : 0;
}

#define POWERS(bits) BINARY(int##bits, ipow, signed_power) BINARY(uint##bits, ipow, unsigned_power)
POWERS(8) POWERS(16) POWERS(32) POWERS(64)

#define FLOAT(x) constant(float32, x)
/* ln 2 in two parts, the first short enough that its product with an exponent is exact. */
#define LN2_HIGH 0.693145751953125f
#define LN2_LOW 1.42860682e-6f

/* a * b + c, in one rounding where the CPU can. Spelled out, so that every loop rounds alike. */
INLINE float32_v fused(float32_v a, float32_v b, float32_v c) {
#if defined(__FMA__) && (VECTOR_BYTES < 64 || defined(__AVX512F__))
    __asm__("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
    return a;
#elif defined(__aarch64__) && VECTOR_BYTES == 16
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
#else
    return a * b + c;
#endif
}

INLINE float32_v between(float32_v x, float low, float high) {
    return at_most(at_least(x, FLOAT(low)), FLOAT(high));
}

INLINE float64_v rectify_float64(float64_v x, float64_v top) {
    x = select(float64, test(x < 0), constant(float64, 0), x);
    return select(float64, test(x > top), top, x);
}

/* For reductions. Only two short instructions wait for `total`. */
INLINE float32_v running_maximum(float32_v total, float32_v x) {
    return (float32_v)((int32_v)at_least(total, x) | (x != x));
}
INLINE float32_v running_minimum(float32_v total, float32_v x) {
    return (float32_v)((int32_v)at_most(total, x) | (x != x));
}

/* The coefficients start with that of the highest power. */
#define POLYNOMIAL(x, ...)                                                      \
    ({                                                                          \
        const float terms[] = {__VA_ARGS__};                                    \
        float32_v sum = FLOAT(terms[0]);                                        \
        UNROLL for (unsigned i = 1; i < sizeof(terms) / sizeof(float); i++)     \
            sum = fused(sum, x, FLOAT(terms[i]));                               \
        sum;                                                                    \
    })

INLINE float32_v negated_float32(float32_v x) { return -x; }
INLINE float64_v negated_float64(float64_v x) { return -x; }
INLINE float32_v fabs_float32(float32_v x) { return (float32_v)((int32_v)x & 0x7fffffff); }

INLINE float32_v with_sign_of(float32_v x, float32_v magnitude) {
    return (float32_v)((int32_v)magnitude | ((int32_v)x & ~0x7fffffff));
}

/* Added to a small number, this rounds it to an integer n, and leaves n + 127 in the low bits. */
#define SHIFTER (0x1.8p23f + 127)
/* 2^n, for n from -126 to 127. For 128 it is infinite. */
INLINE float32_v scale_of(float32_v shifted) { return (float32_v)((uint32_v)shifted << 23); }

/* exp r - 1, for r within ln 2 / 2 of zero. */
INLINE float32_v small_expm1(float32_v r) {
    const float32_v r2 = r * r, high = POLYNOMIAL(r, 0.00139461217f, 0.00836909873f, 0.0416662692f);
    return fused(fused(high, r2, POLYNOMIAL(r, 0.166665166f, 0.5f)), r2, r);
}

/* n + SHIFTER, for the power 2^n that is nearest to exp x. */
INLINE float32_v nearest_power(float32_v x) { return fused(x, FLOAT(1.44269504f), FLOAT(SHIFTER)); }

/* exp x = 2^n * (1 + the result), and `shifted` is n + SHIFTER. */
INLINE float32_v split_exp(float32_v x, float32_v *shifted) {
    const float32_v whole = (*shifted = nearest_power(x)) - SHIFTER;
    return small_expm1(fused(whole, FLOAT(-LN2_LOW), fused(whole, FLOAT(-LN2_HIGH), x)));
}

INLINE float32_v exp_float32(float32_v x) {
    float32_v shifted, y = split_exp(between(x, -104, 89), &shifted) + 1.0f;
#if defined(__AVX512F__) && VECTOR_BYTES == 64
    __asm__("vscalefps %1, %0, %0" : "+v"(y) : "v"(shifted - SHIFTER));
    return y;
#else
    /* Two factors, so that the result can overflow and underflow but the factors cannot. */
    const uint32_v twice = (uint32_v)shifted + 127 - 0x4b400000, first = twice >> 1;
    return y * (float32_v)(first << 23) * (float32_v)((twice - first) << 23);
#endif
}

static inline float32_v expm1_float32(float32_v x) {
    float32_v shifted;
    const float32_v rest = split_exp(between(x, -20, 89), &shifted), half = scale_of(shifted - 1.0f);
    const float32_v result = 2.0f * fused(rest, half, half - 0.5f);
    return select(float32, fabs_float32(x) < 1e-20f, x, result);
}

static inline float64_v sigmoid_float64(float64_v x) { return 1.0 / (1.0 + exp_float64(-x)); }

INLINE float32_v sigmoid_float32(float32_v x) {
    float32_v shifted, y = split_exp(between(-x, -87, 89), &shifted) + 1.0f;
    return 1.0f / fused(y, scale_of(shifted), FLOAT(1));
}

static inline float32_v log_float32(float32_v x) {
    const bool_v is_subnormal = x < 0x1p-126f;
    const int32_v bits = (int32_v)(x * select(float32, is_subnormal, FLOAT(0x1p24f), FLOAT(1)));
    int32_v n = (bits - 0x3f3504f3) >> 23; /* x = m * 2^n, with m between 1/sqrt 2 and sqrt 2 */
    float32_v m = (float32_v)(bits - (n << 23)), whole = convert(float32, n - (is_subnormal & 24));
    float32_v s = (m - 1.0f) / (m + 1.0f), u = s * s; /* log m = 2 atanh s */
    float32_v series = POLYNOMIAL(u, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3);
    float32_v result = series * u * s + whole * LN2_LOW + 2.0f * s + whole * LN2_HIGH;
    result = select(float32, x < __builtin_inff(), result, x);
    result = select(float32, x < 0.0f, FLOAT(__builtin_nanf("")), result);
    return select(float32, x == 0.0f, FLOAT(-__builtin_inff()), result);
}

static inline float32_v log1p_float32(float32_v x) {
    const float32_v sum = x + 1.0f, lost = (x - (sum - 1.0f)) / sum;
    const float32_v result = log_float32(sum) + select(float32, lost == lost, lost, FLOAT(0));
    return select(float32, sum == 1.0f, x, result);
}

INLINE float32_v tanh_float32(float32_v x) {
    float32_v a = fabs_float32(x), u = x * x, shifted;
    float32_v p = POLYNOMIAL(u, -0.00576579264f, 0.0207000528f, -0.0537611715f, 0.133317489f, -0.333332964f);
    const float32_v rest = split_exp(at_most(a + a, FLOAT(20)), &shifted), scale = scale_of(shifted);
    float32_v far = 1.0f - 2.0f / fused(rest, scale, scale + 1.0f);
    return with_sign_of(x, select(float32, a < 0.625f, fused(p * u, a, a), far));
}

/* 1 - erf a = exp (a * excess - a), and the subtraction from 1 is that of expm1. That hides the error
   of a ln 2 in one part. The CPU waits for the longest chain of steps, so `excess` comes in halves. */
INLINE float32_v erf_float32(float32_v x) {
    const float32_v a = at_most(fabs_float32(x), FLOAT(4)), a2 = a * a;
    const float32_v high = POLYNOMIAL(a, 9.38822177e-6f, -0.000118863609f, 0.000637370802f, -0.00167568738f, 0.000169511753f);
    const float32_v excess = fused(high, a2 * a2, POLYNOMIAL(a, 0.0191478208f, -0.102776304f, -0.636619568f, -0.128379166f));
    const float32_v power = fused(excess, a, -a), shifted = nearest_power(power), scale = scale_of(shifted);
    const float32_v rest = small_expm1(fused(shifted - SHIFTER, FLOAT(-(LN2_HIGH + LN2_LOW)), power));
    return with_sign_of(x, fabs_float32(fused(rest, scale, scale - 1.0f)));
}

static inline float64_v normal_cdf_float64(float64_v x) { return 0.5 * erf_float64(x * 0.7071067811865476) + 0.5; }

/* The tail beyond a is 2^(a * slope - 1). As with erf, its error is about an ulp of 1/2, however
   small the tail. At the bound of a, the power reaches -127 and so the scale is 0. */
INLINE float32_v normal_cdf_float32(float32_v x) {
    const float32_v a = at_most(fabs_float32(x), FLOAT(10.185f)), a2 = a * a;
    const float32_v high = POLYNOMIAL(a, -2.33494598e-6f, 3.37377787e-5f, -0.000161293647f, -0.000191703992f);
    const float32_v slope = fused(high, a2 * a2, POLYNOMIAL(a, 0.00712686591f, -0.0525336154f, -0.459198296f, -1.151106f));
    const float32_v shifted = fused(slope, a, FLOAT(SHIFTER - 1)), rest = fused(slope, a, (SHIFTER - 1) - shifted);
    const float32_v power = POLYNOMIAL(rest, 0.000153533721f, 0.00133988773f, 0.00961843692f, 0.0555033237f, 0.240226477f, 0.693147182f, 1);
    const float32_v tail = scale_of(shifted) * power;
    return select(float32, x < 0.0f, tail, 1.0f - tail);
}

float sinf(float), cosf(float);
OUT_OF_LINE float32_v each_lane(float function(float), float32_v x) { return LANEWISE(float32_v, function(x[l])); }

INLINE int any_lane(bool_v x) {
    UNROLL for (int half = LANES / 2; half; half /= 2) x |= LANEWISE(bool_v, x[l ^ half]);
    return x[0];
}

/* pi in two parts, the first short enough that its product with `turns` is exact. */
#define PI_HIGH 0x1.921fb54p1
#define PI_LOW 0x1.10b4611a62633p-29
#define MOST_RADIANS 0x1p22f

/* sin (x + pi * phase), in float64 to be as accurate as libm, to which it leaves very large x. */
INLINE float32_v sine(float32_v x, double phase, float libm(float)) {
    const float64_v wide = convert(float64, x);
    const float64_v shifted = wide * 0.3183098861837907 + phase + 0x1.8p52;
    const float64_v turns = shifted - 0x1.8p52 - phase;
    const float64_v r = wide - turns * PI_HIGH - turns * PI_LOW, u = r * r;
    const float64_v high = (-2.388885968709146e-8 * u + 2.752538165484361e-6) * u - 1.9840868156761633e-4;
    const float64_v y = r * (((high * u + 0.008333331108201898) * u - 0.1666666662614018) * u + 1.0);
    float32_v result = convert(float32, (float64_v)((uint64_v)y ^ (uint64_v)shifted << 63));
    const bool_v is_large = fabs_float32(x) > MOST_RADIANS;
    if (__builtin_expect(any_lane(is_large), 0))
        result = select(float32, is_large, each_lane(libm, x), result);
    return result;
}

static inline float32_v sin_float32(float32_v x) { return sine(x, 0, sinf); }
static inline float32_v cos_float32(float32_v x) { return sine(x, 0.5, cosf); }
