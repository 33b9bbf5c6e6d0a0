/* How the runtime calls a kernel. */
#pragma once

typedef __INT64_TYPE__ i64;

/* Does one task of a launch. `operands` are its reads, then its writes. `scratch` is
   SCRATCH_BYTES of the calling thread's own. A result other than 0 stops the plan. */
typedef int Kernel(char *const *operands, const i64 *args, i64 task, void *scratch);

/* The name under which Python finds a function. In a prebuilt library, each variant has a suffix. */
#ifndef SYMBOL_SUFFIX
#define SYMBOL_SUFFIX
#endif
#ifndef LINKAGE /* In an exported model, no kernel is seen from outside. */
#define LINKAGE
#endif
#define EXPORTED(name) JOIN(name, SYMBOL_SUFFIX)
#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define JOIN_EXPANDED(a, b) a##b

/* Defines a Kernel whose `args` are of a struct that Python has declared (common/structs.py). */
#define KERNEL(name, Args)                                                                  \
    TASK(name, Args);                                                                       \
    LINKAGE int EXPORTED(name)(char *const *operands, const i64 *args, i64 task,            \
                               void *scratch) {                                             \
        return name##_task(operands, (const Args *)args, task, scratch);                    \
    }                                                                                       \
    TASK(name, Args)
#define TASK(name, Args) \
    INLINE int name##_task(char *const *operands, const Args *args, i64 task, void *scratch)

/* A field of any length. Its items lie `distance` words on, so a copy of the field is of no use. */
#define LIST(Item) struct { i64 count; union { i64 distance; const Item *type; }; }
#define ITEMS(list) ((__typeof__((list).type))(&(list).count + (list).distance))

#define LANES ((int)(VECTOR_BYTES / sizeof(T)))
#define T_IS_FLOAT __builtin_types_compatible_p(T, float)
#define SCRATCH_BYTES (1 << 20)
#define CACHE_LINE 64
#ifndef VECTOR_REGISTERS /* An exported model may have fewer, since it keeps its panels' width. */
#define VECTOR_REGISTERS (8 * TILE_VECTORS)
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE static __attribute__((noinline, unused))
/* Given a count, Clang unrolls before it inlines and learns the length, and leaves sums in memory. */
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

/* GCC for Windows aligns the stack to only 16 bytes, and yet keeps wider vectors there with moves
   that fault unless aligned. So the assembler is told to use the unaligned ones. */
#if defined(_WIN32) && defined(__AVX__) && !defined(__clang__)
#define ASSEMBLE_AS(name, other) __asm__(".macro " name " x:vararg\n" other " \\x\n.endm");
ASSEMBLE_AS("vmovaps", "vmovups") ASSEMBLE_AS("vmovapd", "vmovupd") ASSEMBLE_AS("vmovdqa", "vmovdqu")
ASSEMBLE_AS("vmovdqa32", "vmovdqu32") ASSEMBLE_AS("vmovdqa64", "vmovdqu64")
#endif

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 greatest(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 clamp(i64 x, i64 size) { return x < 0 ? 0 : least(x, size - 1); }
