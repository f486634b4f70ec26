#!/usr/bin/env bash
# Installs the package in one way, outside the checkout, and runs it there.
source "$(dirname "$0")/scratch.sh"
python=$scratch/env/bin/python
export TORCH_CUDA_ARCH_LIST=8.0

empty_environment() { rm -rf "$scratch/env" && "$bin/python" -m venv "$scratch/env"; }
site_packages() { "$1" -c "import sysconfig; print(sysconfig.get_path('platlib'))"; }

# A new environment that links to the checkout's packages, to save fetching torch again.
borrowing_environment() {
  empty_environment
  local own && own=$(site_packages "$python")
  for package in "$(site_packages "$bin/python")"/*; do
    case ${package##*/} in *cdkernels* | pip* | setuptools*) ;; *) cp -sRn "$package" "$own/" ;; esac
  done
}

package() { "$bin/python" -m build --outdir "$scratch/dist" "$@" >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }; }
install() { "$python" -m pip install --quiet "$@"; }

# expect TEXT COMMAND...: the command's output, in an empty folder, must hold the text.
expect() {
  local text=$1 && shift
  (cd "$(mktemp -d -p "$scratch")" && "$@") 2>&1 | tee "$scratch/output" | tail -n 12 || [[ -n ${failing:-} ]]
  grep -q "$text" "$scratch/output" || { echo "expected: $text"; exit 1; }
}

check() { expect "cpu (portable): ok" "$scratch/env/bin/cdkernels" check; }
check_and_demo() { check && expect "Fused IDM speed-up" "$scratch/env/bin/cdkernels" demo; }

case $1 in
wheel)
  package --no-isolation # the wheel is built from the sdist, which tests both
  borrowing_environment && install "$(echo "$scratch"/dist/*.whl)[train]"
  check_and_demo
  ;;
sdist)
  package --no-isolation --sdist
  borrowing_environment && install "$(echo "$scratch"/dist/*.tar.gz)[train]"
  check_and_demo
  ;;
git)
  borrowing_environment && install "git+file://$checkout"
  check_and_demo
  ;;
uv)
  package --no-isolation
  for origin in "$scratch"/dist/* "git+file://$checkout"; do
    empty_environment && "$bin/uv" pip install --quiet --python "$python" "cdkernels[train] @ $origin"
    check_and_demo
  done
  ;;
no-compiler)
  borrowing_environment && CXX=absent-compiler install .
  expect "cpu: not run: no C++ compiler" "$scratch/env/bin/cdkernels" check
  expect "slower reference back end" "$scratch/env/bin/cdkernels" demo
  [[ $(grep -c "slower reference back end" "$scratch/output") == 1 ]]
  ;;
compile-error)
  echo "#error planted" >>csrc/common/runtime.h
  borrowing_environment
  failing=1 expect "error planted" "$python" -m pip install "$PWD"
  [[ ! -e $scratch/env/bin/cdkernels ]]
  ;;
old-torch)
  empty_environment
  mkdir "$(site_packages "$python")/torch"
  echo '__version__ = "2.10.0"' | tee "$(site_packages "$python")"/torch/{__init__,version}.py
  failing=1 expect "needs torch 2.11 or newer" "$python" -m pip install --no-deps "$PWD"
  failing=1 expect "needs torch 2.11 or newer" env PYTHONPATH="$PWD" "$python" -c "import cdkernels"
  ;;
other-torches)
  # pip finds a +cpu build only if it is configured with an index that has one.
  package --no-isolation
  for torch in ${TORCHES:-torch==2.11.0 torch==2.13.0+cpu}; do
    empty_environment && install "$torch" "$scratch"/dist/*.whl
    check
  done
  ;;
*) echo "unknown case: $1" && exit 2 ;;
esac
echo "install-$1: ok"
