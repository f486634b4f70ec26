#!/usr/bin/env bash
# One part of `make gpu`. It builds what is missing and needs no network. Logs and tables go to $OUT,
# and all that is there so far into one archive. With REHEARSE=1 it runs without a GPU.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} out=${OUT:-runs/gpu} part=$1 failed=0
mkdir -p "$out/results"
trap 'tar -czf "$out/results.tar.gz" -C "$out" results' EXIT
trap 'exit 124' TERM

if [[ -n ${REHEARSE:-} ]]; then
  device=cpu workers=2 architecture=9.0 sanitizer=()
else
  device=cuda workers=$(nproc) sanitizer=(compute-sanitizer --error-exitcode 1)
  architecture=$("$python" -c "import torch; print(*torch.cuda.get_device_capability(), sep='.')") || exit
  nvidia-smi >"$out/results/card.log"
fi

# step NAME COMMAND...: logs the command and prints its end. A failure does not stop later steps.
step() {
  local name=$1 status=0 start=$SECONDS
  "${@:2}" >"$out/results/$name.log" 2>&1 || status=1
  tail -n 12 "$out/results/$name.log"
  echo "$name: status $status after $((SECONDS - start)) s" | tee -a "$out/results/summary.log"
  failed=$((failed | status))
  return $status
}
# Steps that were started in the background.
finish() { for job in $(jobs -p); do wait "$job" || failed=1; done; }
tests() { OMP_NUM_THREADS=1 "$python" -m pytest -q --dist worksteal -n "$workers" "$@"; }
bench() { "$python" -m pytest -q --benchmark-only --sweeps -k "not scale and not msmt17" "$@"; }
# Compiling takes longer than timing. Several processes fill Triton's and Inductor's caches first.
warm_then_bench() {
  [[ $device == cpu ]] || step "$part-warm-up" tests -n "$1" --benchmark-disable --sweeps -k "not scale and not msmt17" "${@:2}"
  step "$part" bench --benchmark-json "$out/results/$part.json" "${@:2}"
}
# Without torch's caching allocator, a stray access leaves the tensor's own allocation.
sanitize() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitizer[@]}" ${sanitizer:+--tool "$1"} "$python" -m cdkernels check
}

step build env TORCH_CUDA_ARCH_LIST="$architecture" "$python" setup.py -q build_ext --inplace || exit
trainers=(tests/{trainers,inference,data/test_store.py,test_examples.py,test_release.py,ops/gpu/test_real_steps.py})
without_gpu=(tests/{data,ops/test_raw_ops.py,ops/gpu/test_{cuda_sources,triton_compile}.py,models/test_weight_files.py})
case $part in
kernels)
  step check "$python" -m cdkernels check &
  others=("${trainers[@]}" "${without_gpu[@]}")
  step kernels tests "${others[@]/#/--ignore=}" -k "not cpu-"
  ;;
trainers)
  step memcheck sanitize memcheck &
  step racecheck sanitize racecheck &
  step trainers tests "${trainers[@]}"
  ;;
bench-ops) warm_then_bench 8 benchmarks/test_{dsbn,idm,mining,dropout,impact,agra,clustering}.py ;;
bench-step) warm_then_bench 2 benchmarks/test_{resnet_step,fuse}.py ;;
bench-epoch) step "$part" bench --benchmark-json "$out/results/$part.json" benchmarks/test_{input,epoch}.py ;;
*) echo "unknown part: $part" && exit 2 ;;
esac
finish
exit $failed
