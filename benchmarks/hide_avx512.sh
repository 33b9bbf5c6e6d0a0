#!/bin/sh
# Runs a command, and all that it starts, as on a CPU that has AVX2 but no AVX-512 or VNNI.
set -eu
root="$(cd "$(dirname "$0")/.." && pwd)"
mkdir -p "$root/build"
cc -O2 -shared -fPIC "$root/benchmarks/hide_avx512.c" -ldl -o "$root/build/hide_avx512.so"
export LD_PRELOAD="$root/build/hide_avx512.so"
# The C library chooses its memcpy before any preloaded library starts.
export GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW,-AVX512DQ
exec "$@"
