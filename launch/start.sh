#!/usr/bin/env bash
# Runs `meshrun ARGUMENTS...` from the snapshot that holds this file, with an interpreter that suits it.
set -eo pipefail
here=$(CDPATH='' cd "$(dirname "$0")" && pwd)
source "$here/setup.sh" >&2 </dev/null

installed=${XDG_CACHE_HOME:-$HOME/.cache}/meshrun/environments/$meshrun_environment

matches() { "$1" -P "$here/matches.py" "$here/requirements.txt" >/dev/null 2>&1 </dev/null; }

# Half an installation can have all the right versions, so only a marker says that it is whole.
is_installed() { [[ -e $installed/complete && -x $installed/bin/python ]]; }

install() {
  is_installed && return # Another process of this host, or of its file system, was first.
  echo "meshrun: no Python on $HOSTNAME matches this launch; installing one in $installed"
  rm -rf "$installed"
  local uv=uv
  if ! command -v uv >/dev/null; then
    python3 -m pip install --quiet --upgrade --target "$installed.uv" uv || return
    uv=$installed.uv/bin/uv
  fi
  "$uv" venv --quiet --no-project --python "$meshrun_python_version" "$installed" &&
    "$uv" pip install --quiet --compile-bytecode --python "$installed/bin/python" -r "$here/requirements.txt" &&
    touch "$installed/complete"
}

python=${MESHRUN_PYTHON:-$meshrun_site_python}
for candidate in python3 "$meshrun_launching_python"; do
  if [[ -z $python ]] && matches "$candidate"; then python=$candidate; fi
done
if [[ -z $python ]]; then
  if ! is_installed && ! (mkdir -p "${installed%/*}" && exec 9>"$installed.lock" && flock 9 && install) >&2 </dev/null; then
    echo "meshrun: cannot install on $HOSTNAME. Give it pip and a package index, or set \`python\` in the site file." >&2
    exit 2
  fi
  python=$installed/bin/python
fi

export MESHRUN_SNAPSHOT=$here PYTHONPATH=$here/code${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -P -m meshrun.cli "$@"
