#!/bin/sh
# Runs the kernel tests with GCC and Clang at each vector width, and for NEON under qemu-user.
# It needs gcc, clang, gcc-aarch64-linux-gnu, qemu-user and micromamba. Run it from the root.
set -eu
tests="-q tests/kernels --ignore tests/kernels/cuda --ignore tests/kernels/cpu/test_machine.py -k"
in_process="not threads and not narrowest and not clang and not cuda and not interrupt"

for compiler in gcc clang; do
    for level in x86-64:sse2 x86-64-v3:avx2 x86-64-v4:avx512f; do
        echo "== $compiler, ${level#*:}"
        if grep -qw "${level#*:}" /proc/cpuinfo; then
            CC="$compiler -march=${level%:*}" python -m pytest -n auto $tests "$in_process"
        else
            echo "This CPU cannot run it."
        fi
    done
done

echo "== gcc, NEON"
arm="$PWD/.venv-aarch64"
if [ ! -d "$arm" ]; then
    micromamba create --yes --prefix "$arm" --platform linux-aarch64 --channel conda-forge python=3.13
    python -m pip install --quiet --target "$arm/packages" --only-binary :all: --python-version 3.13 \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        hypothesis ml_dtypes numpy optree pytest
fi
# The core has only NEON. On qemu 7.2's default one, NumPy's own matrix products come out wrong.
# The emulated Python cannot start another, so the tests that do are left to the runs above.
CC="aarch64-linux-gnu-gcc -march=armv8-a" PYTHONPATH="engine:kernels:keras_backend:$arm/packages" \
    qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu \
    "$arm/bin/python" -m pytest $tests "$in_process and not test_background and not cannot_load"
