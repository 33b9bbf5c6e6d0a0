// Runs unchanged CUDA source on the host, one block at a time, each thread as a coroutine.
// Everything happens on one OS thread in a fixed order, so every failure repeats.
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static __attribute__((section("cuda_shared")))
#define __syncthreads() emulator::wait_at(__LINE__)
#define memcpy __builtin_memcpy

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float_to_half(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline void atomicMin(unsigned long long *at, unsigned long long x) { *at = x < *at ? x : *at; }

#define UNARY(name)                                                     \
    inline float name(float x) { return __builtin_##name##f(x); }       \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                            \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); }   \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(sqrt) UNARY(erf) UNARY(fabs)
UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(sinh) UNARY(cosh)
UNARY(tanh) UNARY(asin) UNARY(acos) UNARY(atan) BINARY(pow) BINARY(fmod) BINARY(atan2)

extern "C" char __start_cuda_shared[] __attribute__((weak, visibility("hidden")));
extern "C" char __stop_cuda_shared[] __attribute__((weak, visibility("hidden")));

namespace emulator {

enum { OK, WRONG_ARGUMENTS, DIVERGENT_BARRIER };
const int STACK_BYTES = 1 << 16, FINISHED = -1;

// A fiber runs threads one after another until one of them waits, and then stays with that one.
// So a kernel without barriers needs a single fiber.
struct Fiber { void *resume[5]; unsigned thread; int line; };

static Fiber fibers[1024], *current;
static void *scheduler[5];
static char *stacks;
static unsigned started;
static bool descending;
static void (*body)(void **);
static void **arguments;

// swapcontext makes a system call, so it serves only to start a fiber.
__attribute__((noinline)) static void jump(void **to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void switch_to(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

static void wait_at(int line) {
    current->thread = threadIdx.x, current->line = line;
    switch_to(current->resume, scheduler);
}

static unsigned ordered(unsigned i, unsigned count) { return descending ? count - 1 - i : i; }

static void run_fiber() {
    for (;; wait_at(FINISHED))
        while (started < blockDim.x) threadIdx.x = ordered(started++, blockDim.x), body(arguments);
}

__attribute__((noinline)) static void enter(unsigned i) {
    current = fibers + i, threadIdx.x = current->thread;
    if (current->resume[0]) return switch_to(scheduler, current->resume);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + (unsigned long)i * STACK_BYTES, 0, STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static int run_block() {
    for (char *byte = __start_cuda_shared; byte < __stop_cuda_shared; byte++) *byte = -1;  // NaN
    unsigned used = 0;
    for (started = 0; started < blockDim.x;) enter(used++);
    for (;;) {
        unsigned waiting = 0, together = 0;
        for (unsigned i = 0; i < used; i++)
            if (fibers[i].line != FINISHED) waiting++, together += fibers[i].line == fibers[0].line;
        if (!waiting) return OK;
        if (together != blockDim.x) {
            for (Fiber &fiber : fibers) fiber.resume[0] = 0;
            return DIVERGENT_BARRIER;
        }
        for (unsigned i = 0; i < used; i++) enter(i);
    }
}

struct Launch { void **arguments; long *sizes; long count, blocks, threads, descending; char *stacks; };

template <auto kernel, class... Parameters> struct Entry {
    template <int... I> static void unpack(void **values) { kernel(*(Parameters *)values[I]...); }

    static int run(const Launch &launch) {
        long i = 0;
        if (launch.count != sizeof...(Parameters) || ((launch.sizes[i++] != sizeof(Parameters)) || ...))
            return WRONG_ARGUMENTS;
        body = unpack<__integer_pack(int(sizeof...(Parameters)))...>;
        arguments = launch.arguments, descending = launch.descending, stacks = launch.stacks;
        gridDim.x = launch.blocks, blockDim.x = launch.threads;
        for (unsigned block = 0; block < gridDim.x; block++) {
            blockIdx.x = ordered(block, gridDim.x);
            if (int status = run_block()) return status;
        }
        return OK;
    }
};

template <auto kernel, class... Parameters> int run(void (*)(Parameters...), const Launch &launch) {
    return Entry<kernel, Parameters...>::run(launch);
}

}  // namespace emulator

#define EMULATE(name) \
    extern "C" int emulate_##name(const emulator::Launch *launch) { return emulator::run<name>(name, *launch); }
