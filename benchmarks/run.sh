#!/bin/sh
# Reproduces docs/performance.md. Each backend gets an environment of its own, since Keras imports
# whatever is installed. RABBET_PYTHON, JAX_PYTHON and so on name interpreters to use instead.
set -eu
cd "$(dirname "$0")/.."

environment() {
    folder=".venv-$1"
    shift
    [ -d "$folder" ] || python3 -m venv "$folder"
    "$folder/bin/pip" install --quiet "keras>=3.16,<3.17" "$@" >&2
    echo "$PWD/$folder/bin/python"
}
RABBET_PYTHON="${RABBET_PYTHON:-$(environment rabbet --editable ".[data,mpi]" mpich threadpoolctl)}"
CHART_PYTHON="${CHART_PYTHON:-$(environment chart matplotlib)}"
JAX_PYTHON="${JAX_PYTHON:-$(environment jax jax)}"
TENSORFLOW_PYTHON="${TENSORFLOW_PYTHON:-$(environment tensorflow tensorflow-cpu)}"
TORCH_PYTHON="${TORCH_PYTHON:-$(environment torch torch)}"
SERVING_PYTHON="${SERVING_PYTHON:-$(environment serving --editable ".[onnx]" onnxruntime openvino ai-edge-litert)}"
EXPORT_PYTHON="${EXPORT_PYTHON:-$(environment export tensorflow-cpu tf2onnx ai-edge-litert)}"
export RABBET_PYTHON JAX_PYTHON TENSORFLOW_PYTHON TORCH_PYTHON

mkdir -p build
"$RABBET_PYTHON" -m rabbet_kernels.cpu.prebuild  # Under hide_avx512.sh, another one is needed.
"$RABBET_PYTHON" benchmarks/compare.py --json build/compare.json
"$CHART_PYTHON" benchmarks/chart.py build/compare.json docs/performance.svg
for form in interpreted compiled; do
    RABBET_LOOPS=$form "$RABBET_PYTHON" benchmarks/compare.py --backends rabbet --json build/$form.json
done
"$RABBET_PYTHON" benchmarks/folders.py
"$RABBET_PYTHON" benchmarks/text.py
"$RABBET_PYTHON" benchmarks/interactive.py --json build/interactive.json
"$RABBET_PYTHON" benchmarks/compare.py --workloads benchmarks/other_workloads.py --json build/other.json
"$RABBET_PYTHON" benchmarks/compare.py --workloads benchmarks/heavy.py --json build/heavy.json

export RABBET_LOOPS=compiled  # The rest measure the settled state.
"$RABBET_PYTHON" benchmarks/limits.py
TENSORFLOW_PYTHON="$EXPORT_PYTHON" "$SERVING_PYTHON" benchmarks/serving.py --json build/serving.json
TENSORFLOW_PYTHON="$EXPORT_PYTHON" "$SERVING_PYTHON" benchmarks/c_file.py --exports "${TMPDIR:-/tmp}/exports"
