#!/usr/bin/env bash
# Plants one fault at a time in a kernel, and fails unless the tests catch each.
source "$(dirname "$0")/scratch.sh"
missed=0

# plant FILE RIGHT WRONG TESTS...
plant() {
  local file=$1 right=$2 wrong=$3 original status=0
  shift 3
  original=$(<"$file")
  [[ $original == *"$right"* ]] || { echo "$file no longer has: $right"; exit 1; }
  echo "${original/"$right"/"$wrong"}" >"$file"
  build
  "$bin/python" -m pytest -q -x "$@" >"$scratch/tests.log" 2>&1 || status=$?
  if [[ $status == 1 ]]; then echo "caught: $file: $wrong"; else echo "MISSED: $file: $wrong" && missed=1; fi
  echo "$original" >"$file"
}

plant csrc/dropout/cpu.cpp "score > 0 ? probability" "score >= 0 ? probability" tests/ops/test_{ops,dropout}.py -k "dropout and cpu"
plant csrc/graph/cpu.cpp "dots[k] = through_bias" "dots[k] = Vec{}" tests/ops/test_ops.py -k "graph and cpu"
plant csrc/graph/cpu.cpp "sum == 0 ? i == j" "sum == 0 ? 0" tests/ops/test_ops.py -k "graph and cpu"
plant csrc/graph/cpu.cpp "!c.relu || std::isnan" "!c.relu || std::signbit" tests/ops/test_ops.py -k "non_finite and graph and cpu"
plant csrc/conv/winograd.simd.cpp "p.adjoint ? 8 - k : k" "k" tests/ops/test_conv.py
plant csrc/impact/cpu.cpp "series<9>" "series<4>" tests/ops/test_{ops,impact}.py -k "impact and cpu"
if grep -q amx_bf16 /proc/cpuinfo; then
  plant csrc/common/amx.h "steps + (row.step + slack_)" "broadcast(slack_)" tests/ops/test_mining.py
fi
plant cdkernels/ops/_triton/__init__.py "tl.where(x < 0, 0.0, x)" "tl.where(x > 0, x, 0.0)" tests/ops/test_ops.py -k "non_finite and triton"
plant cdkernels/ops/dropout/_triton.py "unit < C, keep, 0.0" "unit <= C, keep, 0.0" tests/ops/test_ops.py -k "dropout and triton"
plant csrc/graph/cuda.cu $'total += part;\n    __syncthreads();' "total += part;" tests/ops/gpu/test_cuda_sources.py -m slow -k tsan
exit $missed
