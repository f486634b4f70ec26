#!/usr/bin/env bash
# One part of `make gpu`. Logs and tables go to $OUT. With REHEARSE=1 it runs without a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} out=${OUT:-runs/gpu} part=$1
mkdir -p "$out"
exec > >(tee "$out/$part.log") 2>&1

if [[ -n ${REHEARSE:-} ]]; then
  device=cpu workers=2 architecture=9.0
else
  device=cuda workers=8
  architecture=$("$python" -c "import torch; print(*torch.cuda.get_device_capability(), sep='.')")
fi

tests() { OMP_NUM_THREADS=2 "$python" -m pytest -q -n $workers "$@"; }
bench() { THP_MEM_ALLOC_ENABLE=1 "$python" -m pytest -q --benchmark-only --table "$out/$part.md" "$@"; }
kernels=(tests/test_{ops,properties}.py)
trainers=(tests/test_{train_idm,train_dgd,train_agra,run,checkpoints,examples,release}.py)

case $part in
build) TORCH_CUDA_ARCH_LIST=$architecture "$python" setup.py -q build_ext --inplace ;;
check) "$python" -m cdkernels check ;;
ops) tests "${kernels[@]}" -k "triton or cuda" ;;
device) tests -n 0 -m "" tests/test_device.py -k "not cpu-" ;;
layers)
  others=("${kernels[@]}" "${trainers[@]}" tests/test_{device,cuda_sources}.py)
  tests "${others[@]/#/--ignore=}"
  ;;
trainers) tests "${trainers[@]}" ;;
sanitizer)
  # Without torch's caching allocator, a stray access leaves the tensor's own allocation.
  for tool in memcheck racecheck; do
    wrapper=(compute-sanitizer --tool "$tool" --error-exitcode 1)
    [[ $device == cuda ]] || wrapper=()
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${wrapper[@]}" "$python" -m cdkernels check
  done
  ;;
bench-idm | bench-dsbn) bench "benchmarks/test_${part#bench-}.py" -k "$device" ;;
bench-ops) bench benchmarks/test_{mining,dropout,impact,agra}.py -k "$device" ;;
bench-step) bench benchmarks/test_{resnet_step,retrieval}.py -k "$device and not scale and not msmt17" ;;
*) echo "unknown part: $part" && exit 2 ;;
esac
