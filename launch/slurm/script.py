"""The sbatch script: directives and variables for the user to edit, then a part that is always the same."""

import re
import shlex
from collections.abc import Iterable, Mapping

# Slurm's own --kill-on-bad-exit would take the first 75 for a failure, and kill those that are still saving.
# srun's status would be that of a task it killed. So each task reports on its stdout, and the script decides.
_SUPERVISE = r"""
export logs=$logs/$SLURM_JOB_ID
mkdir -p "$logs" && rm -f "$logs/status" || exit
status=0 detail= ended=0 stopped=0
# These would filter what Slurm's commands see, this job included.
unset "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SINFO_@}"

record() { echo "$status $detail" | tee "$logs/status"; }
save() { stopped=1; scancel --signal=TERM "$SLURM_JOB_ID"; }
# `meshrun stop` sends USR1. Until a task has started there is nothing to save.
trap 'status=75; record; exit 75' USR1
trap : TERM

# Jobs that share a node need different ports. The kernel hands out those above 32767.
port=$((20000 + SLURM_JOB_ID % 1000 * 10))
while grep -qs ":$(printf %04X $port) " /proc/net/tcp /proc/net/tcp6; do ((port++)); done
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MESHRUN_COORDINATOR=${nodes[0]}:$port
# Some versions of srun don't inherit this from sbatch.
[[ -z ${SLURM_CPUS_PER_TASK-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# With `sizes`, largest first, Slurm gives what nodes it can, and the job uses the most that suit it.
tasks=$SLURM_JOB_NUM_NODES larger=
for size in "${sizes[@]}"; do
  ((size <= tasks)) && tasks=$size && break
  larger=$size
done
grow() { # Saves and requeues once enough nodes are idle, but not twice for the same ones.
  while sleep "${MESHRUN_GROW_SECONDS:-60}"; do
    idle=$(sinfo --noheader --Node --responding --states=idle --partition="$SLURM_JOB_PARTITION" --format='%N %t' |
      awk '$2 == "idle" { print $1 }')
    (($(wc -w <<<"$idle") + SLURM_JOB_NUM_NODES >= larger)) && [[ $idle != "$(cat "$logs/idle")" ]] || continue
    echo "$idle" >"$logs/idle"
    exec scancel --signal=TERM "$SLURM_JOB_ID"
  done
}
if [[ $larger ]]; then
  touch "$logs/idle"
  grow &
  trap "kill $! 2>/dev/null" EXIT
else
  rm -f "$logs/idle"
fi

# Slurm may number its tasks by the network's topology, but process 0 must be on the coordinator's node.
MESHRUN_NODES=$(IFS=,; echo "${nodes[*]:0:tasks}")
export MESHRUN_NODES
task='
  trap : TERM  # Slurm signals the worker too.
  echo started
  IFS=, read -ra nodes <<<"$MESHRUN_NODES"
  for n in "${!nodes[@]}"; do [[ ${nodes[n]} == "$SLURMD_NODENAME" ]] && break; done
  MESHRUN_PROCESS=$n MESHRUN_PROCESSES=$SLURM_NTASKS "$@" >>"$logs/$n.log" 2>&1
  echo "ended $? process $n on $SLURMD_NODENAME"
'
exec 3< <(exec srun --export=ALL --kill-on-bad-exit=1 --cpu-bind=none --nodes="$tasks" --ntasks="$tasks" \
  --nodelist="$MESHRUN_NODES" "${srun_options[@]}" bash -c "$task" task "${worker[@]}" </dev/null)
srun=$!
while read -r -u 3 event code who; do
  case $event:$code in
    started:) trap save USR1 ;;
    ended:0) ((++ended)) ;;
    ended:75) ((++ended)); [[ $detail ]] || status=75 ;;
    # The others cannot save without it. Told to end, srun sends them SIGKILL.
    ended:*) [[ $detail ]] || { status=$code detail="$who exited with status $code"; kill $srun; } ;;
  esac
done
[[ $detail ]] || ((ended == tasks)) || status=1 detail="srun lost a task; see $logs.out"
# A worker that SIGTERM kills was still starting up.
((stopped && status == 143)) && status=75 detail=
record

((status == 0 || status == 2 || stopped)) && exit $status
# Requeueing would bring a cancelled job back. One that is being preempted is Slurm's to requeue.
[[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]] || exit $status
if ((status != 75)); then
  # Only failures since the latest checkpoint count.
  saved="[$(grep -sax 'Saved step [0-9]*\.' "$logs/0.log" | sort -k3n | tail -n 1)]"
  echo "$saved $detail" >>"$logs/failures"
  (($(grep -cF "$saved" "$logs/failures") <= max_restarts)) || exit $status
fi
((stopped)) || scontrol requeue "$SLURM_JOB_ID"
exit $status
"""

_ENROOT_GPUS = """
# enroot gives a container NVIDIA's driver only when asked, and fails if asked on a node without NVIDIA's tools.
if PATH=$PATH:/usr/sbin:/sbin command -v nvidia-container-cli >/dev/null; then
  export NVIDIA_VISIBLE_DEVICES=${NVIDIA_VISIBLE_DEVICES-all}
  export NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES-compute,utility}
fi"""


def batch_script(
    directives: Iterable[str],
    variables: Mapping[str, str | list[str]],
    *,
    exports: Mapping[str, str],
    enroot_gpus: bool,
    folders: Iterable[str],
) -> str:
    lines = ["#!/usr/bin/env bash", *(f"#SBATCH {each}" for each in directives), ""]
    for name, value in variables.items():
        if isinstance(value, str):
            lines.append(f"{name}={_quote(value)}")
        else:
            lines.append(
                f"{name}=(" + "".join(f"\n  {_quote(word)}" for word in value) + ("\n" if value else "") + ")"
            )
    lines += [f"export {name}={_quote(value)}" for name, value in exports.items()]
    lines += [f"mkdir -p {_quote(folder)}" for folder in folders]
    return "\n".join([*lines, *([_ENROOT_GPUS] if enroot_gpus else []), _SUPERVISE])


def directive(option: str) -> str:
    """`--name=value`, quoted for sbatch, whose rules are not the shell's: a backslash escapes everywhere."""
    name, equals, value = option.partition("=")
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return name + equals + value


def _quote(word: str) -> str:
    # sbatch refuses a script that seems to have DOS line breaks.
    return shlex.quote(word).replace("\r", r"'$'\r''")
