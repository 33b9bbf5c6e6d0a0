/* The thread pool. Each thread starts on its own share of a launch's tasks, which keeps data in
   one core's cache from launch to launch, and then takes what the others have left.

   Moving a cache line between cores can take a seventh of a microsecond. So all that a thread needs
   to start, and all that it reports, lies in the one line of its share.

   The pool serves one launch at a time. A caller that finds it busy runs its tasks itself. */
#pragma once
#include <stdatomic.h>

#include "subnormals.h"
#include "system.h"

#define MAX_THREADS 256
/* Long enough to stay awake while Python fetches the next batch. */
#define SPIN_NANOSECONDS 300000
/* So many times as long while a plan runs on one thread, as an RNN on one sample does. */
#define SPELLS_WITHIN_A_PLAN 10

typedef struct {
    Kernel *kernel;
    char *const *operands;
    const i64 *args;
    i64 tasks;
} Job;

typedef struct {
    int threads; /* How many may be at work in the whole process. */
    void *scratch;
} Caller;

typedef struct {
    _Alignas(128) _Atomic i64 untaken; /* The next task in the low half, the end in the high half. */
    _Atomic i64 unfinished;
    _Atomic int failed;
    int width; /* The threads that take part in the launch. */
    Job job;
    _Alignas(128) _Atomic int is_asleep;
    void *scratch;
} Share;

static struct {
    Share shares[MAX_THREADS]; /* The first is the caller's. */
    _Alignas(128) _Atomic int is_busy, callers;
    int threads; /* Those that exist. Only the caller that has set `is_busy` uses it. */
    Monitor sleepers;
} pool;

/* To the background compiler, which gets next to no time on a busy core. background.py sets it. */
_Atomic int lent_cores;

#if defined(__x86_64__)
INLINE void relax(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
INLINE void relax(void) { __asm__ volatile("yield"); }
#else
INLINE void relax(void) {}
#endif

/* Every so often a spinning thread yields, in case the one that it waits for needs its core. */
INLINE void spin(unsigned spins) {
    if (spins % 256) relax();
    else yield_core();
}

INLINE int has_tasks(i64 untaken) { return (untaken & 0xffffffff) < untaken >> 32; }

/* Runs what is left of a share. Returns how many shares may still have tasks to take. */
static int take_tasks(Share *share, void *scratch) {
    i64 done = 0;
    int width = 0;
    for (i64 seen = share->untaken; has_tasks(seen);) {
        if (!atomic_compare_exchange_weak(&share->untaken, &seen, seen + 1)) continue;
        /* A launch cannot end while a task is held, so its job is safe to read now. */
        const Job *job = &share->job;
        if (job->kernel(job->operands, job->args, seen & 0xffffffff, scratch)) share->failed = 1;
        width = job->tasks > share->width ? share->width : 0;
        done++, seen++;
    }
    if (done) share->unfinished -= done;
    return width;
}

/* After a wake-up it spins again, since the caller may have taken its tasks meanwhile. */
static void await_tasks(Share *share) {
    for (;;) {
        for (int spell = 0; spell < (pool.callers ? SPELLS_WITHIN_A_PLAN : 1); spell++) {
            const i64 deadline = nanoseconds() + SPIN_NANOSECONDS;
            for (unsigned spins = 1; spins % 64 || nanoseconds() < deadline; spins++) {
                if (has_tasks(share->untaken)) return;
                spin(spins);
            }
        }
        enter(&pool.sleepers);
        share->is_asleep = 1;
        while (share->is_asleep && !has_tasks(share->untaken)) sleep_in(&pool.sleepers);
        share->is_asleep = 0;
        leave(&pool.sleepers);
    }
}

static ThreadResult work(void *own) {
    Share *const share = own;
    const int self = share - pool.shares;
    set_float_mode(float_mode() | ZERO_SUBNORMALS);
    for (;;) {
        await_tasks(share);
        const int width = take_tasks(share, share->scratch);
        for (int i = 1; i < width; i++) take_tasks(pool.shares + (self + i) % width, share->scratch);
    }
    return 0;
}

/* Only the forking thread lives on in a child, and another may have been in the middle of a launch. */
static void forget_other_threads(void) {
    for (Share *share = pool.shares; share < pool.shares + MAX_THREADS; share++)
        share->untaken = 0, share->failed = 0, share->is_asleep = 0;
    pool.threads = 0, pool.callers = 0, pool.is_busy = 0;
}
__attribute__((constructor)) static void watch_forks(void) { after_forks(forget_other_threads); }

/* Makes do with fewer threads if the system refuses some. */
static void start_workers(int wanted) {
    reset(&pool.sleepers);
    for (pool.threads = 1; pool.threads < wanted; pool.threads++) {
        Share *share = pool.shares + pool.threads;
        if (!share->scratch) share->scratch = allocate_scratch();
        if (!share->scratch || !start_thread(work, share)) break;
    }
}

static void wake_workers(int width) {
    int any = 0;
    for (Share *share = pool.shares + 1; share < pool.shares + width; share++)
        if (share->is_asleep) share->is_asleep = 0, any = 1;
    if (!any) return;
    enter(&pool.sleepers);
    wake_all(&pool.sleepers);
    leave(&pool.sleepers);
}

/* Runs the tasks from `first` on, with up to `width` threads. The caller has set `is_busy`. */
static int share_out(const Caller *caller, const Job *job, i64 first, int width) {
    if (!pool.threads) start_workers(caller->threads);
    const i64 tasks = job->tasks - first;
    width = least(least(width, pool.threads), tasks);
    for (int i = width; i--;) {
        Share *share = pool.shares + i;
        const i64 start = first + tasks * i / width, end = first + tasks * (i + 1) / width;
        share->job = *job, share->width = width;
        atomic_store_explicit(&share->unfinished, end - start, memory_order_relaxed);
        share->untaken = end << 32 | start;
    }
    wake_workers(width);
    for (int i = 0; i < width; i++) take_tasks(pool.shares + i, caller->scratch);
    int failed = 0;
    for (Share *share = pool.shares; share < pool.shares + width; share++) {
        for (unsigned spins = 1; share->unfinished; spins++) spin(spins);
        if (share->failed) share->failed = 0, failed = 1;
    }
    atomic_store_explicit(&pool.is_busy, 0, memory_order_release);
    return failed;
}

/* Runs every task of a kernel, and returns whether any failed. */
static int launch(const Caller *caller, const Job *job) {
    for (i64 task = 0; task < job->tasks; task++) {
        const int width = caller->threads - lent_cores - pool.callers + 1; /* Each other caller needs a core. */
        if (width > 1 && task + 1 < job->tasks && !pool.is_busy && !atomic_exchange(&pool.is_busy, 1))
            return share_out(caller, job, task, width);
        if (job->kernel(job->operands, job->args, task, caller->scratch)) return 1;
    }
    return 0;
}
