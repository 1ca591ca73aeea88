# Sourced by the other scripts. `prepare [test]` makes .venv where needed and puts it on PATH.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Every cell starts an interpreter, which is several times slower without cached bytecode.
unset PYTHONDONTWRITEBYTECODE

install_once() {
  local wanted="$root${1:+[$1]}" stamp="$root/.venv/installed-${1:-base}" state
  state="$root $(cat "$root/pyproject.toml" "$root/pins.txt" | cksum)"
  [[ -f $stamp && $(<"$stamp") == "$state" ]] && return
  echo "Installing speccost${1:+[$1]} in $root/.venv" >&2
  # The pinned torch is built on CUDA 13, so pip must pick an older one beside CUDA 12.
  grep -v "$([[ $1 == cuda12* ]] && echo '^torch==' || echo '^$')" "$root/pins.txt" >"$root/.venv/pins.txt"
  python -m pip install --quiet --constraint "$root/.venv/pins.txt" --editable "$wanted"
  echo "$state" >"$stamp"
}

prepare() {
  if [[ ! -x $root/.venv/bin/pip ]]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
      echo "error: speccost needs Python 3.11 or newer. Name one with PYTHON=python3.12" >&2
      exit 1
    }
    "${PYTHON:-python3}" -m venv "$root/.venv"
  fi
  export PATH="$root/.venv/bin:$PATH"
  install_once ""
  local cuda
  cuda=$(python -P -m speccost.devices.cupy_build)
  if [[ -n $cuda ]]; then install_once "$cuda"; fi
  if [[ ${1:-} == test ]]; then install_once "${cuda:+$cuda,}test"; fi
}
