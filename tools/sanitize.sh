#!/usr/bin/env bash
# Runs the C++ under the address and undefined-behaviour sanitizers.
source "$(dirname "$0")/scratch.sh"
sanitizers="-fsanitize=address,undefined -fno-sanitize-recover=all"
CXXFLAGS="-O1 -g1 $sanitizers" LDFLAGS=$sanitizers build
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 "$bin/python" -m pytest -q --capture=sys \
  -k "not triton and not compile and not compiling and not opcheck and not faiss and not reference and not processes and not trainer and not resnet50" \
  tests/ops/test_{raw_ops,ops,properties,mining,centres,augment,conv,dsbn}.py tests/retrieval tests/nn/fusion/test_{save_memory,group_norm,pools}.py
