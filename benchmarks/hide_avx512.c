/* Preloaded into a process on Linux, this hides AVX-512 and VNNI from it.

   Each library has its own switch for that, or none, but all of them ask `cpuid`. So the system is
   told to make that instruction fault, and the handler answers in its place. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXTENDED_FEATURES 7
#define HIDDEN_IN_EBX                                                                    \
    (bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL)
#define HIDDEN_IN_ECX \
    (bit_AVX512VBMI | bit_AVX512VBMI2 | bit_GFNI | bit_AVX512VNNI | bit_AVX512BITALG | bit_AVX512VPOPCNTDQ)
#define HIDDEN_IN_EDX (bit_AVX512VP2INTERSECT | bit_AVX512FP16 | bit_AMX_BF16 | bit_AMX_TILE | bit_AMX_INT8)
#define HIDDEN_IN_SECOND_EAX (bit_AVXVNNI | bit_AVX512BF16)

static const char cpuid_code[] = {0x0f, 0xa2};

static long allow_cpuid(int is_allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed); }

static int real_sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    return ((__typeof__(sigaction) *)dlsym(RTLD_NEXT, "sigaction"))(number, action, old);
}

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || memcmp((void *)registers[REG_RIP], cpuid_code, sizeof cpuid_code)) {
        real_sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, 0); /* A real fault, which now recurs. */
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], eax, ebx, ecx, edx;
    allow_cpuid(1);
    __cpuid_count(leaf, subleaf, eax, ebx, ecx, edx);
    allow_cpuid(0);
    if (leaf == EXTENDED_FEATURES && subleaf == 0) ebx &= ~HIDDEN_IN_EBX, ecx &= ~HIDDEN_IN_ECX, edx &= ~HIDDEN_IN_EDX;
    if (leaf == EXTENDED_FEATURES && subleaf == 1) eax &= ~HIDDEN_IN_SECOND_EAX;
    registers[REG_RAX] = eax, registers[REG_RBX] = ebx, registers[REG_RCX] = ecx, registers[REG_RDX] = edx;
    registers[REG_RIP] += sizeof cpuid_code;
}

__attribute__((constructor)) static void hide(void) {
    real_sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, 0);
    if (allow_cpuid(0)) perror("This system cannot make cpuid fault"), _exit(1);
}

/* Some programs, such as GCC, would replace the handler with one that reports a crash. */
int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    return real_sigaction(number, number == SIGSEGV ? 0 : action, old);
}

sighandler_t signal(int number, sighandler_t handler) {
    return number == SIGSEGV ? SIG_DFL : ((__typeof__(signal) *)dlsym(RTLD_NEXT, "signal"))(number, handler);
}
