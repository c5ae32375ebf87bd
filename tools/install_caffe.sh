#!/usr/bin/env bash
# Put conda-forge's BVLC Caffe 1.0, which the tests compare with, into the folder $1.
# It is built for x86-64 Linux. This needs micromamba.
set -euo pipefail
prefix=$1
works() { "$prefix/bin/python" -I -c 'import caffe, lmdb' 2>/dev/null; }
works && exit 0

conda=(--yes --quiet --prefix "$prefix" --channel conda-forge)
micromamba create "${conda[@]}" --file "$(dirname "$0")/caffe_libraries.txt"
# Its recorded dependencies cannot be met any more. A package given by address skips the solver.
address=$(micromamba search --json --channel conda-forge caffe=1.0=py38h651ffd7_210 |
  grep -o '"url": *"[^"]*"' | head -n 1 | cut -d '"' -f 4)
micromamba install "${conda[@]}" "$address"
works || { echo "Caffe is in $prefix, but does not import." >&2; exit 1; }
