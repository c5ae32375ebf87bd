#!/usr/bin/env bash
# install_windows.sh DIR REQUIREMENT...
# Installs a Windows Python and Windows wheels in DIR. DIR/python starts it under Wine.
# Needs wine, micromamba and uv, but neither root nor a screen.
set -euo pipefail
mkdir -p "$1"
folder=$(cd "$1" && pwd)
root=$folder/root
version=3.11 # From 3.12, `platform` asks WMI, which Wine 8 cannot answer.

if [[ ! -d $root ]]; then
  micromamba create --quiet --yes --no-pyc --prefix "$root" \
    --channel conda-forge --platform win-64 python=$version
  rm -rf "$root/lib" # micromamba puts pip there, and Wine would confuse it with `Lib`.
fi

# Wine needs neither .NET nor a browser here, but its own C runtime lacks functions NumPy calls.
export WINEPREFIX=$folder/wine WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b"
WINEDEBUG=-all wine winecfg -v win10

cat >"$folder/python" <<END
#!/bin/sh
export WINEPREFIX="$WINEPREFIX" WINEDLLOVERRIDES="$WINEDLLOVERRIDES" WINEPATH="$root/Library/bin"
export WINEDEBUG=\${WINEDEBUG:--all} LC_ALL=C.UTF-8
exec wine "$root/python.exe" "\$@"
END
chmod +x "$folder/python"

uv pip install --quiet --only-binary :all: --reinstall-package recaffe \
  --python-platform x86_64-pc-windows-msvc --python-version $version \
  --target "$root/Lib/site-packages" "${@:2}"
