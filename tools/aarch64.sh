#!/usr/bin/env bash
# Cross-compiles the portable kernels. It needs g++-aarch64-linux-gnu, or another compiler as CROSS.
source "$(dirname "$0")/scratch.sh"
for source in csrc/*/{cpu,*.simd}.cpp csrc/arrays/{jaccard,pool}.cpp csrc/common/system.cpp; do
  echo "$source"
  "${CROSS:-aarch64-linux-gnu-g++}" -std=c++20 -O3 -Wall -Werror -Wno-psabi -DCDK_ISA=portable -Icsrc \
    -c "$source" -o "$scratch/kernel.o"
done
