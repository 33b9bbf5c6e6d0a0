/* The `math` macro of expressions.py. The float32 functions that networks lean on are written
   for vectors and are within 4 ulp; the rest call libm lane by lane. The polynomials are
   least-squares fits on Chebyshev nodes. */
#pragma once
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
BOTH(UNARY, sin) BOTH(UNARY, cos) BOTH(UNARY, tan)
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

/* A NaN comes through. */
INLINE float32_v between(float32_v x, float low, float high) {
#if defined(__AVX__) && (VECTOR_BYTES < 64 || defined(__AVX512F__))
    __asm__("vmaxps %0, %1, %0; vminps %0, %2, %0" : "+&v"(x) : "v"(FLOAT(low)), "v"(FLOAT(high)));
    return x;
#else
    return select(float32, x > high, FLOAT(high), select(float32, x < low, FLOAT(low), x));
#endif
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

INLINE float32_v fabs_float32(float32_v x) { return (float32_v)((int32_v)x & 0x7fffffff); }

INLINE float32_v with_sign_of(float32_v x, float32_v magnitude) {
    return (float32_v)((int32_v)magnitude | ((int32_v)x & ~0x7fffffff));
}

INLINE float32_v power_of_two(int32_v n) { return (float32_v)((n + 127) << 23); }

/* exp x = 2^n * (1 + the result) */
INLINE float32_v split_exp(float32_v x, float lowest, float32_v *n) {
    x = between(x, lowest, 89);
    float32_v shifted = fused(x, FLOAT(1.44269504f), FLOAT(0x1.8p23f));
    float32_v whole = shifted - 0x1.8p23f; /* round(x / ln 2) */
    float32_v r = fused(whole, FLOAT(-LN2_LOW), fused(whole, FLOAT(-LN2_HIGH), x)), r2 = r * r;
    float32_v high = POLYNOMIAL(r, 0.00139461217f, 0.00836909873f, 0.0416662692f);
    *n = whole;
    return fused(fused(high, r2, POLYNOMIAL(r, 0.166665166f, 0.5f)), r2, r);
}

INLINE float32_v exp_float32(float32_v x) {
    float32_v whole, y = split_exp(x, -104, &whole) + 1.0f;
#if defined(__AVX512F__) && VECTOR_BYTES == 64
    __asm__("vscalefps %1, %0, %0" : "+v"(y) : "v"(whole));
    return y;
#else
    /* Two factors, so that the result can overflow and underflow but the factors cannot. */
    const int32_v n = convert(int32, whole);
    return y * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
#endif
}

static inline float32_v expm1_float32(float32_v x) {
    float32_v n;
    const float32_v rest = split_exp(x, -20, &n), half = power_of_two(convert(int32, n) - 1);
    const float32_v result = 2.0f * fused(rest, half, half - 0.5f);
    return select(float32, fabs_float32(x) < 1e-20f, x, result);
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
    float32_v a = fabs_float32(x), u = x * x;
    float32_v p = POLYNOMIAL(u, -0.00576579264f, 0.0207000528f, -0.0537611715f, 0.133317489f, -0.333332964f);
    float32_v far = 1.0f - 2.0f / (exp_float32(a + a) + 1.0f);
    return with_sign_of(x, select(float32, a < 0.625f, fused(p * u, a, a), far));
}

INLINE float32_v erf_float32(float32_v x) {
    float32_v a = fabs_float32(x), u = x * x, t = between(a, 0, 4) - 1.0f;
    float32_v near = POLYNOMIAL(u, 7.88249711e-5f, -0.000801885499f, 0.00518931194f, -0.0268543288f,
                                0.112835975f, -0.376126269f, 1.12837917f);
    float32_v log_erfc = POLYNOMIAL(t, 0.000153278281f, -0.00170857261f, 0.0097411331f, -0.0414192244f,
                                    -0.84313674f, -2.63896543f, -1.84960553f);
    return with_sign_of(x, select(float32, a < 1.0f, near * a, 1.0f - exp_float32(log_erfc)));
}
