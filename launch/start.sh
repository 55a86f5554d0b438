#!/usr/bin/env bash
# Runs `meshrun ARGUMENTS...` from the snapshot that holds this file, with an interpreter that suits it.
set -eo pipefail
here=$(cd "$(dirname "$0")" && pwd)
source "$here/setup.sh" >&2 </dev/null

matches() { "$1" -I "$here/matches.py" "$here/requirements.txt" >/dev/null 2>&1 </dev/null; }

install() {
  matches "$1/bin/python" && return # Another process of this host, or of its file system, was first.
  echo "meshrun: no Python on $(hostname) matches this launch; installing one in $1"
  local uv=uv
  if ! command -v uv >/dev/null; then
    python3 -m pip install --quiet --upgrade --target "$1.uv" uv || return
    uv=$1.uv/bin/uv
  fi
  "$uv" venv --quiet --allow-existing --python "$meshrun_python_version" "$1" &&
    "$uv" pip install --quiet --compile-bytecode --python "$1/bin/python" --requirement "$here/requirements.txt"
}

python=${MESHRUN_PYTHON:-$meshrun_site_python}
installed=${XDG_CACHE_HOME:-$HOME/.cache}/meshrun/environments/$meshrun_environment
for candidate in "$installed/bin/python" python3 "$meshrun_launching_python"; do
  if [[ -z $python ]] && matches "$candidate"; then python=$candidate; fi
done
if [[ -z $python ]]; then
  mkdir -p "$installed"
  if ! { flock 9 && install "$installed"; } 9>"$installed.lock" >&2 </dev/null; then
    echo "meshrun: cannot install on $(hostname). Give it a package index, or set \`python\` in the site file." >&2
    exit 2
  fi
  python=$installed/bin/python
fi

export MESHRUN_SNAPSHOT=$here PYTHONPATH=$here/code${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -P -m meshrun.cli "$@"
