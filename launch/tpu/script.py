"""The bash that runs on a TPU's hosts, and the script that `--dry-run` prints around it."""

import hashlib
import shlex

from ..agent.script import agent_arguments, start_command, start_script, unpack_script
from ..job import Job
from .gcloud import ADDRESS, NODES, STANDING, Pod


def install_script(job: Job) -> str:
    """Reads the archive and then the secrets. It waits for the installation, so that a failure is heard of."""
    return f"""\
set -eo pipefail
head -c {len(job.snapshot.archive)} | (
{unpack_script(job)})
while IFS= read -r -d '' secret; do export "$secret"; done
{start_command(job)} --help >/dev/null
"""


def agent_script(pod: Pod, job: Job) -> str:
    # The leading host lets a living supervisor act first, which could not tell this deletion from the user's.
    delay = 4 * pod.settings.poll_seconds
    arguments = agent_arguments(job, slices=True, on_end=_release(pod), on_end_delay=delay)
    return "set -eo pipefail\n" + start_script(job, arguments)


def launch_script(pod: Pod, job: Job, archive: str) -> str:
    ssh = " ".join(f'"{word}"' if "$" in word else word for word in pod.ssh("$node", "$worker", "$command"))
    address = shlex.join(pod.describe_node("$node", ADDRESS)).replace("'$node'", '"$node"')
    secrets = "".join(f"  printf '%s\\0' \"{name}=${name}\"\n" for name in job.secrets) or "  :\n"
    return f"""\
#!/usr/bin/env bash
# Starts {job.name} on {pod.cluster}. Host 0 deletes the slice when the run ends, if this
# script created it. Only `meshrun launch tpu` itself recreates a slice after a preemption.
set -eo pipefail
{"".join(f': "${{{name}:?is a secret that the job needs}}"\n' for name in job.secrets)}
{_assigned("install", install_script(job))}
{_assigned("start", agent_script(pod, job))}
secrets() {{
{secrets}}}
snapshot_and_secrets() {{ cat {shlex.quote(archive)} && secrets; }}
standing() {{ {shlex.join(pod.describe(STANDING))}; }}
release() {{ {_release(pod)}; }}
on_host() {{
  local node=$1 worker=$2 command=$3
  {ssh}
}}
on_every_host() {{ # Runs $2 with the output of $1.
  local process=0 children=()
  for node in $nodes; do
    address=$({address})
    for worker in {{0..{pod.workers - 1}}}; do
      "$1" | on_host "$node" "$worker" "MESHRUN_PROCESS=$process MESHRUN_ADDRESS=$address; $2" &
      children+=($!) process=$((process + 1))
    done
  done
  for child in "${{children[@]}}"; do wait "$child"; done
}}

if ! standing >/dev/null 2>&1; then
  trap release EXIT
  {shlex.join(pod.create())}
fi
until state=$(standing); [[ $state == ACTIVE* ]]; do
  case $state in FAILED* | SUSPEND* | DELETING*) echo "{pod.settings.name} is $state" >&2 && exit 1 ;; esac
  sleep {pod.settings.poll_seconds:g}
done

nodes=$({shlex.join(pod.describe(NODES))} | tr ';' ' ')
[[ $nodes == *[a-z]* ]] || nodes='{" ".join(pod.nodes)}'
for node in $nodes; do on_host "$node" 0 true </dev/null; done # Hands each slice the SSH key.
on_every_host snapshot_and_secrets "$install"
on_every_host secrets "MESHRUN_LAUNCH=$(date -u +%Y%m%d-%H%M%S)-$$; $start"
trap - EXIT
"""


def _release(pod: Pod) -> str:
    """Deletes the resource if it is this run's. One that Google has suspended is left as evidence of that."""
    standing, delete = shlex.join(pod.describe(STANDING)), shlex.join(pod.delete())
    return f"case $({standing}) in SUSPEND*) ;; *[[:space:]]{pod.owner}) {delete} ;; esac"


def _assigned(variable: str, text: str) -> str:
    """A here-document, which keeps a script readable. No line of the text can be its end."""
    end = f"END_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"
    return f"IFS= read -r -d '' {variable} <<'{end}' || true\n{text}{end}\n"
