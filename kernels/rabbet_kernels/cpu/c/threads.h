/* The thread pool. Each thread starts on its own share of a launch's tasks, which keeps data in
   one core's cache from launch to launch, and then takes what the others have left.

   The pool serves one launch at a time. A caller that finds it busy runs its tasks itself. */
#pragma once
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "subnormals.h"

#define MAX_THREADS 256
/* Long enough to stay awake while Python fetches the next batch. */
#define SPIN_NANOSECONDS 300000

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
    _Alignas(128) _Atomic i64 tasks; /* The next task in the low half, the end in the high half. */
    _Atomic int is_asleep;
    void *scratch;
} Share;

static struct {
    Share shares[MAX_THREADS]; /* The first is the caller's. */
    Job job;
    _Atomic int width; /* The threads that take part in the latest launch. */
    _Atomic int failed;
    _Alignas(128) _Atomic i64 unfinished;
    _Alignas(128) _Atomic i64 launches;
    _Alignas(128) _Atomic int is_busy, callers;
    int threads; /* Those that exist. Only the caller that has set `is_busy` uses it. */
    pthread_mutex_t mutex;
    pthread_cond_t wake;
} pool;

#if defined(__x86_64__)
INLINE void relax(void) { __builtin_ia32_pause(); }
#else
INLINE void relax(void) {}
#endif

/* Every so often a spinning thread yields, in case the one that it waits for needs its core. */
INLINE void spin(unsigned spins) {
    if (spins % 256) relax();
    else sched_yield();
}

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (i64)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void take_tasks(int self, void *scratch) {
    i64 done = 0;
    for (int i = 0, width = pool.width; i < width; i++) {
        _Atomic i64 *tasks = &pool.shares[(self + i) % width].tasks;
        for (i64 seen = *tasks; (seen & 0xffffffff) < seen >> 32;) {
            if (!atomic_compare_exchange_weak(tasks, &seen, seen + 1)) continue;
            /* A launch cannot end while a task is held, so its job is safe to read now. */
            if (pool.job.kernel(pool.job.operands, pool.job.args, seen & 0xffffffff, scratch))
                pool.failed = 1;
            done++, seen++;
        }
    }
    if (done) pool.unfinished -= done;
}

INLINE int is_wanted(int self, i64 seen) { return pool.launches != seen && self < pool.width; }

static void await_launch(int self, i64 seen) {
    i64 deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; spins % 64 || nanoseconds() < deadline; spins++) {
        if (is_wanted(self, seen)) return;
        spin(spins);
    }
    pthread_mutex_lock(&pool.mutex);
    pool.shares[self].is_asleep = 1;
    while (!is_wanted(self, seen)) pthread_cond_wait(&pool.wake, &pool.mutex);
    pool.shares[self].is_asleep = 0;
    pthread_mutex_unlock(&pool.mutex);
}

static void *work(void *share) {
    const int self = (Share *)share - pool.shares;
    set_float_mode(float_mode() | ZERO_SUBNORMALS);
    for (;;) {
        i64 seen = pool.launches;
        take_tasks(self, pool.shares[self].scratch);
        await_launch(self, seen);
    }
    return 0;
}

/* Only the forking thread lives on in a child, and another may have been in the middle of a launch. */
static void forget_other_threads(void) {
    for (int i = 0; i < MAX_THREADS; i++) pool.shares[i].tasks = 0, pool.shares[i].is_asleep = 0;
    pool.threads = 0, pool.callers = 0, pool.is_busy = 0, pool.failed = 0;
}
__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(0, 0, forget_other_threads);
}

/* Makes do with fewer threads if the system refuses some. */
static void start_workers(int wanted) {
    pthread_mutex_init(&pool.mutex, 0);
    pthread_cond_init(&pool.wake, 0);
    sigset_t all, previous; /* Workers inherit the mask, and signals are Python's business. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    for (pool.threads = 1; pool.threads < wanted; pool.threads++) {
        Share *share = pool.shares + pool.threads;
        pthread_t thread;
        if (!share->scratch) share->scratch = aligned_alloc(128, SCRATCH_BYTES);
        if (!share->scratch || pthread_create(&thread, 0, work, share)) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &previous, 0);
}

/* Runs the tasks from `first` on, with `width` threads. The caller has set `is_busy`. */
static int share_out(const Caller *caller, const Job *job, i64 first, int width) {
    if (!pool.threads) start_workers(caller->threads);
    const i64 tasks = job->tasks - first;
    pool.job = *job;
    pool.unfinished = tasks;
    pool.width = width = least(width, pool.threads);
    for (int i = 0; i < width; i++)
        pool.shares[i].tasks = (first + tasks * (i + 1) / width) << 32 | (first + tasks * i / width);
    pool.launches++;
    for (int i = 1; i < width; i++) {
        if (!pool.shares[i].is_asleep) continue;
        pthread_mutex_lock(&pool.mutex);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.mutex);
        break;
    }
    take_tasks(0, caller->scratch);
    for (unsigned spins = 1; pool.unfinished; spins++) spin(spins);
    const int failed = pool.failed && atomic_exchange(&pool.failed, 0);
    atomic_store_explicit(&pool.is_busy, 0, memory_order_release);
    return failed;
}

/* Runs every task of a kernel, and returns whether any failed. */
static int launch(const Caller *caller, const Job *job) {
    for (i64 task = 0; task < job->tasks; task++) {
        const int width = caller->threads - pool.callers + 1; /* Each other caller needs a core. */
        if (width > 1 && task + 1 < job->tasks && !pool.is_busy && !atomic_exchange(&pool.is_busy, 1))
            return share_out(caller, job, task, width);
        if (job->kernel(job->operands, job->args, task, caller->scratch)) return 1;
    }
    return 0;
}
