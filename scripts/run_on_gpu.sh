#!/usr/bin/env bash
# Runs the checks that need a CUDA GPU, with random-weight models: only four tokenizers are downloaded.
#
#   scripts/run_on_gpu.sh [--out DIRECTORY] [STAGE ...] [-- ARGUMENTS]
#
# Stages (default: all but memory). A stage that fails does not stop the next.
#   tests       tests/cuda, and every other test that has a CUDA case       ARGUMENTS go to pytest
#   notebooks   the notebooks, in bfloat16 and as a T4                      ... to benchmarks.notebooks
#   equality    promptlab's outputs against its peers', in float32          ... to benchmarks
#   benchmarks  promptlab's speed against its peers' (needs `.[bench]`)     ... to benchmarks
#   memory      each method's peak memory as a T4                           ... to benchmarks.memory
#
# The notebooks and benchmarks use CUDA graphs unless PROMPTLAB_CUDA_GRAPHS=0.
# PYTHON is the interpreter. MODEL_DIRECTORY keeps the models between runs (up to 12 GB). The hub is off while the
# models are in use, so the benchmarks need their data sets in PROMPTLAB_DATA or in the cache of `datasets`.
set -uo pipefail

repository=$(cd "$(dirname "$0")/.." && pwd)
output_directory=$repository/runs/gpu
stages=()
while (($#)); do
    case $1 in
        --out) output_directory=${2:?--out needs a directory}; shift 2 ;;
        --) shift; break ;;
        tests | notebooks | equality | benchmarks | memory) stages+=("$1"); shift ;;
        *) sed -n '2,/^set /s/^# \{0,1\}//p' "$0" >&2; exit 2 ;;
    esac
done
if (($#)) && ((${#stages[@]} != 1)); then
    echo "Arguments after -- need exactly one stage." >&2
    exit 2
fi
((${#stages[@]})) || stages=(tests notebooks equality benchmarks)

python=${PYTHON:-$(command -v "$repository/.venv/bin/python" || echo python3)}
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "torch finds no CUDA GPU in $python." >&2
    exit 2
fi
mkdir -p "$output_directory" "${MODEL_DIRECTORY:=$repository/runs/random-models}" || exit
output_directory=$(cd "$output_directory" && pwd)
model_directory=$(cd "$MODEL_DIRECTORY" && pwd)
cd "$repository" || exit
export PYTHONUNBUFFERED=1 HF_HUB_DISABLE_PROGRESS_BARS=1

# Each argument is a profile or a model. They are written in parallel.
write_models() {
    printf '%s\n' "$@" | xargs -P 4 -n 1 "$python" -m benchmarks.real_shapes "$model_directory"
}

write_benchmark_models() {
    write_models HuggingFaceTB/SmolLM2-1.7B-Instruct FacebookAI/roberta-large google/flan-t5-base
}

# On CUDA, transformers would download the peers' kernels from the hub, and fail without it.
run_with_random_models() {
    USE_HUB_KERNELS=0 HF_HUB_CACHE=$model_directory HF_HUB_OFFLINE=1 "$python" -m "$@"
}

run_tests() {
    local files parallel=()
    files=$(grep -rl --include='test_*.py' --exclude-dir=cuda --exclude-dir=benchmarks '"cuda"' tests)
    "$python" -c 'import xdist' 2>/dev/null && parallel=(-n 8)
    # shellcheck disable=SC2086
    "$python" -m pytest -q --tb=short --continue-on-collection-errors "${parallel[@]}" -k cuda tests/cuda $files "$@"
}

run_notebooks() {
    write_models smoke gpu && "$python" -m benchmarks.notebooks "$model_directory" --out "$output_directory/notebooks" "$@"
}

run_size() {
    local size=$1 directory=$output_directory/benchmarks status=0
    shift
    write_benchmark_models || return
    run_with_random_models benchmarks --sizes "$size" --timeout 600 --out "$directory" "$@" || status=$?
    "$python" -m benchmarks.table "$directory" --sizes "$size" --all-rows >"$directory/$size.md"
    [[ $size == equality ]] || "$python" -m benchmarks.table "$directory" --sizes "$size"
    return "$status"
}

run_equality() { run_size equality "$@"; }

run_benchmarks() { run_size gpu "$@"; }

run_memory() {
    write_models gpu && run_with_random_models benchmarks.memory gpu --as-t4 --out "$output_directory/benchmarks" "$@"
}

exit_status=0
for stage in "${stages[@]}"; do
    start=$SECONDS
    result=passed
    "run_$stage" "$@" 2>&1 | tee -a "$output_directory/$stage.log" || { result=FAILED; exit_status=1; }
    echo "$stage $result in $((SECONDS - start)) s"
done
exit "$exit_status"
