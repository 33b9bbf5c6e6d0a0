/* Reads a vector of weights in each format in which they are stored. The formats after PLAIN are
   compiled only with DECODES, and for a T of float. */
#pragma once
#include "typed.h"

#if !DECODES
typedef struct {} Fields;
INLINE int code_bits(const int format) { return 8 * sizeof(T); }
INLINE int is_integer(const int format) { return 0; }
INLINE Vector load_codes(const int format, const char *line, i64 v, Fields fields) { return ((const Vector *)line)[v]; }
#else
#include "vectors.h"

/* An integer is read as itself plus `offset`: its bits are put into those of 2^23, whose last place
   is 1. Subtracting the offset then takes the zero point along, and nothing has to be converted. */
typedef struct { uint32_v shifts, mask, flips; float offset; } Fields;

#define EACH_FORMAT(F) F(PLAIN) F(AS_BFLOAT16) F(AS_FLOAT16) F(BFLOAT16) F(FLOAT16) F(BYTES) F(NIBBLES) F(CRUMBS) /* But SHARED. */

INLINE int is_integer(const int format) { return format >= BYTES; }

/* Along a line. A SHARED byte has its other fields in the neighbouring lines. */
INLINE int code_bits(const int format) {
    return format < BFLOAT16 ? 32 : !is_integer(format) ? 16 : format == NIBBLES ? 4 : format == CRUMBS ? 2 : 8;
}

INLINE Fields fields_of(int bits, int is_signed) {
    const unsigned sign = is_signed ? 1 << (bits - 1) : 0;
    const uint32_v shifts = LANEWISE(uint32_v, l) * bits % 32;
    return (Fields){shifts, constant(uint32, (1 << bits) - 1), constant(uint32, 0x4b000000 | sign), 0x1p23f + sign};
}

INLINE uint32_v widen_bytes(const char *p) {
    uint32_v wide;
#ifdef IS_WIDE_X86
    __asm__("vpmovzxbd %1, %0" : "=v"(wide) : "m"(*(const char (*)[LANES])p));
#elif defined(__aarch64__) && VECTOR_BYTES == 16
    __asm__("ldr %s0, %1\n\tuxtl %0.8h, %0.8b\n\tuxtl %0.4s, %0.4h" : "=w"(wide) : "Q"(*(const char (*)[4])p));
#elif defined(__SSE2__) && VECTOR_BYTES == 16
    __asm__("movd %1, %0\n\tpunpcklbw %2, %0\n\tpunpcklwd %2, %0" : "=&x"(wide) : "m"(*(const char (*)[4])p), "x"((uint32_v){0}));
#else
    wide = LANEWISE(uint32_v, (unsigned char)p[l]);
#endif
    return wide;
}

/* Each lane gets the word that holds its field. */
INLINE uint32_v spread_words(const char *p, const int bytes) {
    typedef unsigned Word __attribute__((aligned(1)));
    typedef unsigned short Half __attribute__((aligned(1)));
    const uint32_v first = constant(uint32, bytes == 1 ? (unsigned char)*p : bytes == 2 ? *(const Half *)p : *(const Word *)p);
    return bytes <= 4 ? first : select(uint32, lanes_below(LANES / 2), first, constant(uint32, ((const Word *)p)[1]));
}

INLINE Vector load_codes(const int format, const char *line, i64 v, Fields fields) {
    const int bytes = LANES * code_bits(format) / 8;
    const char *p = line + v * bytes;
    if (format == PLAIN) return *(const Vector *)p;
    if (format == AS_BFLOAT16) return round_to(bfloat16, *(const Vector *)p);
    if (format == AS_FLOAT16) return round_to(float16, *(const Vector *)p);
    if (format == BFLOAT16) return load_bfloat16((const bfloat16_s *)p);
    if (format == FLOAT16) return load_float16((const float16_s *)p);
    const uint32_v words = bytes == LANES ? widen_bytes(p) : spread_words(p, bytes);
    return (Vector)((format == BYTES ? words : words >> fields.shifts & fields.mask) ^ fields.flips);
}
#endif

INLINE i64 bytes_of(const int format, i64 codes) { return (codes * code_bits(format) + 7) >> 3; }

/* An integer has its `bias` subtracted: the offset of its fields, and any zero point. */
INLINE Vector load_weights(const int format, const char *line, i64 v, Fields fields, const Vector *bias) {
    return is_integer(format) ? load_codes(format, line, v, fields) - *bias : load_codes(format, line, v, fields);
}
