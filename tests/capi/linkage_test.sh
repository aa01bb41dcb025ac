#!/usr/bin/env bash
# Usage: linkage_test.sh LIBRARY HEADER
# The library exports just the header's functions, and loads without MPI, NCCL, BLAS or a CUDA driver.
set -euo pipefail

declared=$(grep -oE '\bgradwire_[a-z_]+\(' "$2" | tr -d '(' | sort -u)
exported=$(nm --dynamic --defined-only --format=just-symbols "$1" | grep -v ^_Z | sort)
diff --unified --label declared --label exported <(echo "$declared") <(echo "$exported")

needed=$(readelf --dynamic "$1" | grep -F '(NEEDED)')
if grep -E '\[lib(mpi|nccl|cu|openblas)' <<<"$needed"; then
  echo "$1 must not need the libraries above" >&2
  exit 1
fi
