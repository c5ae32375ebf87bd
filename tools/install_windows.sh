#!/usr/bin/env bash
# install_windows.sh DIR WHEEL REQUIREMENT...
# Installs a Windows Python and Windows wheels in DIR. DIR/python starts it under Wine.
# Needs wine, micromamba and uv, but neither root nor a screen.
set -euo pipefail
mkdir -p "$1"
folder=$(cd "$1" && pwd)
root=$folder/root
version=3.11 # From 3.12, `platform` asks WMI, which Wine 8 cannot answer.

# An install that was interrupted starts again.
if [[ ! -e $root/installed ]]; then
  rm -rf "$root"
  micromamba create --quiet --yes --no-pyc --prefix "$root" \
    --channel conda-forge --platform win-64 python=$version
  rm -rf "$root/lib" # micromamba puts pip there, and Wine would confuse it with `Lib`.
  touch "$root/installed"
fi

# Wine needs neither .NET nor a browser here, but its own C runtime lacks functions NumPy calls.
export WINEPREFIX=$folder/wine WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b"
WINEDEBUG=-all wine winecfg -v win10

cat >"$folder/python" <<END
#!/usr/bin/env bash
export WINEPREFIX="$WINEPREFIX" WINEDLLOVERRIDES="$WINEDLLOVERRIDES" WINEPATH="$root/Library/bin"
export WINEDEBUG=\${WINEDEBUG:--all} LC_ALL=C.UTF-8
# Under Wine 8, Python cannot start if its output is a file of the host's.
set -o pipefail
wine "$root/python.exe" "\$@" 2>&1 | cat
END
chmod +x "$folder/python"

# Newer builds of these two need bcryptprimitives.dll, which Windows has and Wine 8 has not.
uv pip install --quiet --only-binary :all: \
  --python-platform x86_64-pc-windows-msvc --python-version $version \
  --target "$root/Lib/site-packages" pip "cramjam<2.8.4" "fastcrc<0.3.1" "${@:2}"
# Only Windows' own pip makes the commands as users get them.
"$folder/python" -m pip install --quiet --no-index --no-deps --force-reinstall \
  --no-warn-script-location --disable-pip-version-check "$2"
