# Sourced by the other scripts: moves to a copy of the sources that is removed on exit.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
bin=$checkout/.venv/bin
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/source"
tar -C "$checkout" --exclude={'*.so',__pycache__,_skipped_builds.json} -c \
  cdkernels csrc tests setup.py pyproject.toml MANIFEST.in README.md LICENSE | tar -C "$scratch/source" -x
cd "$scratch/source"

# Builds the CPU libraries beside the copied sources.
build() { NVCC=none "$bin/python" setup.py -q build_ext --inplace >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }; }
