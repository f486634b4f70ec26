# Sourced by the other scripts: moves to a copy of the sources that is removed on exit.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
bin=$checkout/.venv/bin
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/source"
git -C "$checkout" ls-files -z --cached --others --exclude-standard |
  tar -C "$checkout" --null -T - -c | tar -C "$scratch/source" -x
cd "$scratch/source"

# Builds the CPU libraries beside the copied sources.
build() { NVCC=none "$bin/python" setup.py -q build_ext --inplace >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }; }
