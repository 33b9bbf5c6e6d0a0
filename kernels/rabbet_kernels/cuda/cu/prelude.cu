// Types, memory access and the vocabulary of expressions.py. NVRTC has no standard headers.
// For a dtype T, T_s is an element in memory and T_v is a value in a register.

typedef long long i64;
typedef unsigned long long u64;

#define DECLARE(T, stored, value) typedef stored T##_s; typedef value T##_v;
#define DECLARE_PLAIN(T, type) DECLARE(T, type, type)
struct Half { unsigned short bits; };
struct BrainFloat { unsigned short bits; };

DECLARE_PLAIN(float32, float) DECLARE_PLAIN(float64, double)
DECLARE_PLAIN(int8, signed char) DECLARE_PLAIN(int16, short)
DECLARE_PLAIN(int32, int) DECLARE_PLAIN(int64, i64)
DECLARE_PLAIN(uint8, unsigned char) DECLARE_PLAIN(uint16, unsigned short)
DECLARE_PLAIN(uint32, unsigned) DECLARE_PLAIN(uint64, u64)
DECLARE(bool, unsigned char, bool) DECLARE(float16, Half, float) DECLARE(bfloat16, BrainFloat, float)

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

#ifdef __CUDA_ARCH__  // Two instructions, in place of a header that is slow to parse.
INLINE float half_to_float(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

INLINE unsigned short float_to_half(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
#endif

template <class T> INLINE T load(const T *p) { return *p; }
INLINE float load(const Half *p) { return half_to_float(p->bits); }
INLINE float load(const BrainFloat *p) { return __uint_as_float((unsigned)p->bits << 16); }

template <class T, class V> INLINE void store(T *p, V x) { *p = (T)x; }
INLINE void store(Half *p, float x) { p->bits = float_to_half(x); }
INLINE void store(BrainFloat *p, float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(p->bits) : "f"(x));
#else
    const unsigned bits = __float_as_uint(x);
    p->bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

template <class T> using Value = decltype(load((const T *)0));

template <class T> INLINE float rounded(float x) {
    T stored;
    store(&stored, x);
    return load(&stored);
}

// N neighbouring elements as they lie in memory. They move in accesses of up to 16 bytes, and their
// address must be a multiple of that size.
template <int BYTES> struct Bits { alignas(BYTES < 16 ? BYTES : 16) unsigned words[BYTES / 4]; };
template <> struct Bits<2> { unsigned short words[1]; };
template <> struct Bits<1> { unsigned char words[1]; };
template <class T, int N> struct Vector {
    Bits<sizeof(T) * N> bits;
    INLINE Value<T> operator[](int i) const {
        T items[N];
        memcpy(items, &bits, sizeof bits);
        return load(items + i);
    }
};

template <int N, class T> INLINE Vector<T, N> load_vector(const T *p) { return *(const Vector<T, N> *)p; }

template <int N, class T, class Stride> INLINE Vector<T, N> load_vector(const T *p, Stride stride) {
    T items[N];
    UNROLLED for (int i = 0; i < N; i++) items[i] = p[i * stride];
    Vector<T, N> vector;
    memcpy(&vector, items, sizeof vector);
    return vector;
}

template <class T, class V> INLINE void store_pair(T *p, V x, V y) { store(p, x), store(p + 1, y); }
#if __CUDA_ARCH__ >= 800
INLINE void store_pair(Half *p, float x, float y) {
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(x), "f"(y));
    memcpy(p, &bits, 4);
}

INLINE void store_pair(BrainFloat *p, float x, float y) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(x), "f"(y));
    memcpy(p, &bits, 4);
}
#endif

template <class T, class V, int N> INLINE void store_vector(T *p, const V (&values)[N]) {
    T items[N];
    UNROLLED for (int i = 0; i + 1 < N; i += 2) store_pair(items + i, values[i], values[i + 1]);
    if (N % 2) store(items + N - 1, values[N - 1]);
    Vector<T, N> vector;
    memcpy(&vector, items, sizeof vector);
    *(Vector<T, N> *)p = vector;
}

template <class T, class Stride, class V, int N> INLINE void store_vector(T *p, Stride stride, const V (&values)[N]) {
    UNROLLED for (int i = 0; i < N; i++) store(p + i * stride, values[i]);
}

// See divisors.py. In 32 bits, `x` must be below 2^31.
#define HAS_Divisor
struct Divisor { i64 size, multiplier, shift; };
INLINE unsigned quotient(unsigned x, const Divisor &by) {
    return ((unsigned)((u64)x * (unsigned)by.multiplier >> 32) + x) >> (unsigned)by.shift;
}
INLINE u64 quotient(u64 x, const Divisor &by) { return x / by.size; }

// Divides `x`, and returns the remainder: the position along the innermost of the axes left in it.
template <class Index> INLINE Index peel(Index &x, const Divisor &by) {
    const Index before = x;
    x = quotient(x, by);
    return before - x * (Index)by.size;
}

// Over each group of LANES neighbouring threads, which all get it. The whole warp must call this.
template <int LANES = 32, class T> INLINE T warp_sum(T x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
    return x;
}

template <class T> INLINE T rectify(T x, T top) { x = x < (T)0 ? (T)0 : x; return x > top ? top : x; }
#if __CUDA_ARCH__ >= 800
INLINE float rectify(float x, float top) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(top));
    return x;
}
#endif
INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
// In four instructions. Its error is about what the last bit of `x` would change.
INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
template <class T> INLINE T normal_cdf(T x) { return T(0.5) * erf(x * T(0.7071067811865476)) + T(0.5); }

#define INFINITE __uint_as_float(0x7f800000)
#define test(comparison) (comparison)
#define select(T, condition, a, b) ((condition) ? (T##_v)(a) : (T##_v)(b))
#define constant(T, x) ((T##_v)(x))
#define convert(T, x) ((T##_v)(x))
#define round_to(T, x) rounded<T##_s>(x)
#define round_result round_to
#define math(T, name, ...) ((T##_v)name(__VA_ARGS__))  // CUDA overloads these for float.

// CuPy has the GPU take a subnormal float for zero, which these three would magnify. They scale it
// by 2^24 first, from its bits.
INLINE bool is_subnormal(float x) { return (__float_as_uint(x) & 0x7fffffff) - 1 < 0x7fffff; }
INLINE float scaled(float x) {
    const int bits = __float_as_uint(x);
    return is_subnormal(x) ? (bits & 0x7fffff) * (bits < 0 ? -0x1p-125f : 0x1p-125f) : x;
}
INLINE float full_log(float x) { return log(scaled(x)) - (is_subnormal(x) ? 16.6355323f : 0); }
INLINE float full_sqrt(float x) { return sqrt(scaled(x)) * (is_subnormal(x) ? 0x1p-12f : 1); }
INLINE float full_pow(float x, float y) { return pow(scaled(x), y) * (is_subnormal(x) ? pow(0x1p-24f, y) : 1); }
INLINE double full_log(double x) { return log(x < 0 ? -1.0 : x); }  // Else a tiny one counts as -0.
INLINE double full_sqrt(double x) { return sqrt(x); }
INLINE double full_pow(double x, double y) { return pow(x, y); }
#define log full_log
#define sqrt full_sqrt
#define pow full_pow

// A change of sign keeps a subnormal, as on a CPU, so that it reaches those.
template <class T> INLINE T negated(T x) { return -x; }
#ifdef __CUDA_ARCH__
INLINE float negated(float x) { asm("xor.b32 %0, %0, 0x80000000;" : "+f"(x)); return x; }
INLINE float full_fabs(float x) { asm("and.b32 %0, %0, 0x7fffffff;" : "+f"(x)); return x; }
INLINE double full_fabs(double x) { return fabs(x); }
#define fabs full_fabs
#endif

template <class T> INLINE T ipow(T base, T exponent) {
    if (exponent < (T)1 && exponent != 0 && base != 1 && base != (T)-1) return 0;
    u64 result = 1, square = base;
    for (u64 bits = exponent; bits; bits >>= 1, square *= square)
        if (bits & 1) result *= square;
    return (T)result;
}

// A generated loop's arguments. Those of a hand-written kernel are a struct that Python declares.
template <int N> struct Words { i64 words[N]; };

// See status.py. Every kernel returns at once while `failed` is set.
struct Report { i64 check; u64 value; };
struct Status { i64 failed; u64 first_bad; Report *report; };

// Unrolling a loop of unknown length costs a division to run, and most of the time to compile.
#define ROLLED _Pragma("unroll 1")
#define EACH(i, count)                                                           \
    ROLLED for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); \
                i += (i64)gridDim.x * blockDim.x)

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 clamped(i64 x, i64 size) { return x < 0 ? 0 : least(x, size - 1); }

// How the threads of a generated loop combine their totals, always in the same order. The whole block
// calls these. `scratch` is shared memory, with room for every thread's totals.

// The block's totals form a row of `columns` for each lane. Thread i gets the total of column i.
template <class V, int N, class Reducer>
INLINE V combine_columns(const V (&totals)[N], Reducer reduce, int lanes, int columns, void *scratch) {
    V *const rows = (V *)scratch;
    __syncthreads();
    store_vector(rows + threadIdx.x * N, totals);
    __syncthreads();
    V total = rows[threadIdx.x];
    if (threadIdx.x < columns) {
        _Pragma("unroll 8") for (int lane = 1; lane < lanes; lane++) reduce(total, rows[lane * columns + threadIdx.x]);
    }
    return total;
}

// The first of each `lanes` neighbours, which are a power of two in number, gets the total of them all.
template <class V, class Reducer> INLINE V combine_neighbours(V total, Reducer reduce, int lanes, void *scratch) {
    ROLLED for (int distance = min(lanes, 32) / 2; distance; distance /= 2)
        reduce(total, (V)__shfl_xor_sync(~0u, total, distance));
    if (lanes <= 32) return total;
    V *const of_warp = (V *)scratch + threadIdx.x / 32;
    __syncthreads();
    if (threadIdx.x % 32 == 0) *of_warp = total;
    __syncthreads();
    if ((threadIdx.x & lanes - 1) == 0) {
        ROLLED for (int warp = 1; warp < lanes / 32; warp++) reduce(total, of_warp[warp]);
    }
    return total;
}

// True in that one of `blocks` which gets here last, and which then sees what the others stored.
// The counter starts at 0, and is left so.
INLINE bool is_last_block(const unsigned *counter, unsigned blocks) {
    __syncthreads();
    unsigned earlier = blocks;
    if (threadIdx.x == 0) {
#if __CUDA_ARCH__ >= 700
        asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(blocks - 1) : "memory");
#else
        __threadfence(), earlier = atomicInc((unsigned *)counter, blocks - 1), __threadfence();
#endif
    }
    return __syncthreads_or(earlier == blocks - 1);
}
