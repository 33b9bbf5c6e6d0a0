#!/bin/bash
# Tests the wheels in dist/ from x86-64 Linux: `make test-platforms`. Name parts to run only those.
# It needs micromamba and uv, and Debian's wine, wine64, qemu-user, libc6-arm64-cross and llvm.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD work=$PWD/build/platforms
mkdir -p "$work"
unset CC PYTHONPATH PYTHONDONTWRITEBYTECODE  # The tests start many interpreters.
unset OPENBLAS_CORETYPE  # NumPy would use instructions that an emulated CPU lacks.
export RABBET_NUM_THREADS=2 RABBET_EXECUTOR=c OPENBLAS_NUM_THREADS=1

# install PART WHEEL UV-OPTIONS...: the wheel and the tests' packages, in a folder of that part's.
install() {
    uv pip install --quiet --target "$work/$1/packages" --only-binary :all: \
        --reinstall-package keras-rabbet "$root"/dist/*"$2".whl hypothesis pytest "${@:3}"
}

linux() {
    local python=$work/linux/python/bin/python
    uv venv --quiet --allow-existing "$work/linux/python"
    install linux manylinux_2_17_x86_64 --python "$python"
    local bare=(env PATH= PYTHONPATH="$work/linux/packages")
    tests/check_installed.sh "${bare[@]}" "$python"
    echo "Its interpreter against loops from this machine's compiler:"
    PYTHONPATH="$work/linux/packages" "$python" -m pytest -q tests/kernels/cpu/test_interpreter.py
    echo "On a CPU with no AVX:"
    "${bare[@]}" "$(command -v qemu-x86_64)" -cpu Nehalem "$python" -m rabbet check | grep -av '^ok'
}

windows() {
    local python=$work/windows/python packages="windows/packages é 包"
    export WINEPREFIX=$work/windows/prefix WINEDEBUG=-all LC_ALL=C.UTF-8
    export WINEDLLOVERRIDES='mscoree,mshtml=;winemenubuilder.exe,winedbg.exe=d'
    if [ ! -d "$python" ]; then
        CONDA_OVERRIDE_WIN=10 micromamba create --quiet --yes --prefix "$python" \
            --platform win-64 --channel conda-forge python=3.11
        rm -rf "$python/lib"  # A stray twin of Lib.
    fi
    [ -d "$WINEPREFIX" ] || { wine wineboot --init && wine winecfg -v win10; }
    install "$packages" win_amd64 --python-platform windows --python-version 3.11
    # Wine's own C runtime lacks functions that NumPy needs. Python under it can write only to pipes.
    WINEDLLOVERRIDES="ucrtbase=n,b;$WINEDLLOVERRIDES" WINEPATH="Z:$python/Library/bin" \
        PYTHONPATH="Z:$work/$packages/packages" \
        tests/check_installed.sh wine "$python/python.exe" </dev/null 2>&1 | cat
}

arm() {
    local python=$work/arm/python
    [ -d "$python" ] || micromamba create --quiet --yes --prefix "$python" \
        --platform linux-aarch64 --channel conda-forge python=3.13
    install arm manylinux_2_17_aarch64 --python-platform aarch64-manylinux_2_28 --python-version 3.13
    # A script that the emulated Python takes for itself, so that it can start others.
    cat >"$python/bin/emulated" <<END
#!/bin/sh
exec "$(command -v qemu-aarch64)" -L /usr/aarch64-linux-gnu -0 "\$0" "$python/bin/python" "\$@"
END
    chmod +x "$python/bin/emulated"
    local bare=(env PATH= PYTHONPATH="$work/arm/packages")
    # qemu 7.2 aborts when the forked child of any threaded program starts a thread.
    export PYTEST_ADDOPTS="--deselect tests/kernels/cpu/test_machine.py::test_the_thread_pool_survives_a_fork"
    # On qemu 7.2's default core, NumPy's own matrix products come out wrong.
    tests/check_installed.sh "${bare[@]}" QEMU_CPU=cortex-a72 "$python/bin/emulated"
    echo "On a CPU with int8 dot products:"
    "${bare[@]}" QEMU_CPU=neoverse-n1 "$python/bin/emulated" -m rabbet check | grep -av '^ok'
}

macos() {
    python tests/inspect_macos.py dist/*macosx_11_0_arm64.whl
}

for part in ${@:-linux windows arm macos}; do
    echo "== $part"
    (set -e; "$part")
done
