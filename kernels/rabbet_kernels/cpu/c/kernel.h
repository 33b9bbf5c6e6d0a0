/* How the runtime calls a kernel. */
#pragma once

typedef __INT64_TYPE__ i64;

/* Does one task of a launch. `operands` are its reads, then its writes. `scratch` is
   SCRATCH_BYTES of the calling thread's own. A result other than 0 stops the plan. */
typedef int Kernel(char *const *operands, const i64 *args, i64 task, void *scratch);

#define KERNEL(name) int name(char *const *operands, const i64 *args, i64 task, void *scratch)
#define SCRATCH_BYTES (1 << 20)

#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE static __attribute__((noinline, unused))
#define UNROLL _Pragma("GCC unroll 16")

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 clamp(i64 x, i64 size) { return x < 0 ? 0 : least(x, size - 1); }
