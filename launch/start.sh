#!/usr/bin/env bash
# Runs `meshrun ARGUMENTS...` from the snapshot that holds this file, with an interpreter that suits it.
set -eo pipefail
here=$(CDPATH='' cd "$(dirname "$0")" && pwd)
source "$here/setup.sh" >&2 </dev/null

installed=${XDG_CACHE_HOME:-$HOME/.cache}/meshrun/environments/$meshrun_environment

matches() { "$1" -P "$here/matches.py" "$here/requirements.txt" >/dev/null 2>&1 </dev/null; }

# Half an installation can have all the right versions, so only a marker says that it is whole.
is_installed() { [[ -e $installed/complete && -x $installed/bin/python ]]; }

fail() {
  echo "meshrun: cannot install on $HOSTNAME:" "$@" >&2
  exit 2
}
no_index="give it pip and a package index, or set \`python\` in the site file."

install() {
  is_installed && return # Another process of this host, or of its file system, was first.
  echo "meshrun: no Python on $HOSTNAME matches this launch; installing one in $installed"
  rm -rf "$installed"
  local uv=uv
  if ! command -v uv >/dev/null; then
    python3 -m pip install --quiet --upgrade --target "$installed.uv" uv || fail "$no_index"
    uv=$installed.uv/bin/uv
    # uv reads none of pip's settings, and a host with a mirror may reach nothing else.
    local index=${PIP_INDEX_URL:-$(python3 -m pip config get global.index-url 2>/dev/null)}
    [[ -z $index || -n $UV_DEFAULT_INDEX$UV_INDEX_URL ]] || export UV_DEFAULT_INDEX=$index
  fi
  new_environment() { "$uv" venv --quiet --no-project --python "$1" "$installed"; }
  if ! new_environment "$meshrun_python_version" && ! new_environment '>=3.12'; then
    fail "it has no Python 3.12, which uv downloads from GitHub and not from a package index. Install it in the" \
      "site's \`setup\`, or name a mirror as UV_PYTHON_INSTALL_MIRROR in its \`env\`."
  fi
  "$uv" pip install --quiet --compile-bytecode --python "$installed/bin/python" -r "$here/requirements.txt" \
    --constraint <(echo "$meshrun_constraint") || fail "$no_index"
  touch "$installed/complete"
}

python=${MESHRUN_PYTHON:-$meshrun_site_python}
for candidate in python3 "$meshrun_launching_python"; do
  if [[ -z $python ]] && matches "$candidate"; then python=$candidate; fi
done
if [[ -z $python ]]; then
  is_installed || (
    mkdir -p "${installed%/*}" && exec 9>"$installed.lock" && flock 9 ||
      fail "it needs flock, and a cache that it can write to. Set XDG_CACHE_HOME in the site's \`env\`."
    install
  ) >&2 </dev/null || exit 2
  python=$installed/bin/python
fi

export MESHRUN_SNAPSHOT=$here PYTHONPATH=$here/code${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -P -m meshrun.cli "$@"
