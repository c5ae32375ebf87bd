#!/usr/bin/env bash
# install_arm.sh DIR REQUIREMENT...
# Installs an AArch64 Python and Arm wheels in DIR, to run under qemu-user. DIR/cortex-a72 starts
# it on a plain Armv8.0 core, and DIR/neoverse-v1 on one with dot products and bf16.
# Needs qemu-aarch64, micromamba and uv, but neither root nor binfmt_misc.
set -euo pipefail
mkdir -p "$1"
folder=$(cd "$1" && pwd)
root=$folder/root
version=3.12

# An install that was interrupted starts again.
if [[ ! -e $root/installed ]]; then
  rm -rf "$root"
  CONDA_OVERRIDE_GLIBC=2.28 micromamba create --quiet --yes --no-pyc --prefix "$root" \
    --channel conda-forge --platform linux-aarch64 \
    python=$version sysroot_linux-aarch64=2.28 libstdcxx
  touch "$root/installed"
fi

# add_core NAME QEMU_CPU PART FEATURES
add_core() {
  local files=$folder/$1.files
  mkdir -p "$files/proc"
  ln -sfn "$root"/aarch64-conda-linux-gnu/sysroot/{lib,lib64} "$files"
  # LLVM learns the core from this file, and qemu before 8.2 would show it the host's.
  printf 'processor\t: 0\nFeatures\t: %s\nCPU implementer\t: 0x41\nCPU part\t: %s\n' \
    "fp asimd aes pmull sha1 sha2 crc32 cpuid $4" "$3" >"$files/proc/cpuinfo"
  # The launcher passes as the interpreter, so sys.executable starts children under qemu too.
  cat >"$folder/$1" <<END
#!/bin/sh
exec qemu-aarch64 -cpu $2 -L "$files" -0 "$folder/$1" -E PYTHONHOME="$root" \\
  -E OPENBLAS_NUM_THREADS=1 -E LD_LIBRARY_PATH="$root/lib" "$root/bin/python$version" "\$@"
END
  chmod +x "$folder/$1"
}
add_core cortex-a72 cortex-a72 0xd08 ""
add_core neoverse-v1 max,sve=off,sme=off,pauth=off 0xd40 "atomics fphp asimdhp asimddp i8mm bf16"

uv pip install --quiet --only-binary :all: --reinstall-package recaffe \
  --python-platform aarch64-manylinux_2_28 --python-version $version \
  --target "$root/lib/python$version/site-packages" "${@:2}"
