"""The bash script that starts a job over ssh. `--dry-run` prints it, and a launch runs it."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ...common.paths import is_remote
from ..agent.script import start_command, start_script, unpack_script
from ..job import Job

# Keeps to bash 3.2, which is what a Mac has.
_DRIVER = """\
# on PROCESS FUNCTION INPUT: runs the function on that process's host, with what INPUT prints as its input.
# All of it travels by standard input, which no login shell interprets and no `ps` shows.
on() {
  {
    declare -f "$2"
    echo "set -eo pipefail; MESHRUN_LAUNCH=$launch MESHRUN_PROCESS=$1; $2; exit"
    "$3"
  } | "${ssh[@]}" "${hosts[$1]}" bash -s 2>&1 | sed "s/^/${hosts[$1]}: /" >&2
}

# everywhere FUNCTION INPUT COMPLAINT
everywhere() {
  local first process pids failed=
  for ((first = 0; first < ${#hosts[@]}; first += parallel)); do
    pids=()
    for ((process = first; process < first + parallel && process < ${#hosts[@]}; process++)); do
      on "$process" "$1" "$2" &
      pids[process]=$!
    done
    for process in "${!pids[@]}"; do
      wait "${pids[process]}" || failed+="${failed:+, }${hosts[process]}"
    done
    [[ -z $failed ]] || { echo "$3 $failed, for the reason above. The job has not started."; exit 2; }
  done
}
"""

_KEEPER = """\
# For as long as this machine stays up, a host that is back gets a new agent, and the job grows again.
(
  trap '' HUP INT
  while gone=$(await_gone); do
    for process in $gone; do
      on "$process" check true && on "$process" prepare archive && on "$process" start secrets || :
    done
    sleep 10
  done
) </dev/null >/dev/null 2>&1 &"""


def ssh_script(
    job: Job,
    *,
    ssh: Sequence[str],
    hosts: Sequence[str],
    parallel: int,
    archive: Path,
    address: str | None,
    port: int | None,
    agent_arguments: Sequence[str],
    abandon: Sequence[str],
    await_gone: Sequence[str],
) -> str:
    """Its argument names the launch. Given that name too, `abandon` ends the agents that have started, and
    `await_gone` prints the processes whose agents are gone, or fails once the job has ended.
    """
    shared = not is_remote(job.run_dir)
    board = f"{shlex.quote(job.run_dir)}/agents"
    unshared = f"{job.run_dir} is not the launching machine's folder. Use a bucket or a mount that all share."
    checks = [
        "hash tar setsid",
        *(
            [f'test -d {board}/"$MESHRUN_LAUNCH" || {{ echo {shlex.quote(unshared)}; exit 1; }}']
            if shared
            else []
        ),
        *(_path_check(key, path) for path, key in job.paths.items()),
        *([_port_check(port)] if port else []),
    ]
    secrets = [f"printf '%s\\0' \"{name}=${name}\"" for name in job.secrets]
    return "\n".join(
        [
            "#!/usr/bin/env bash",
            f"# Starts {job.name}: one agent on each host, which outlives this script.",
            "set -eo pipefail",
            "launch=${1:-$(date -u +%Y%m%d-%H%M%S)-$$}",
            f"hosts=({shlex.join(hosts)})",
            f"ssh=({shlex.join(ssh)})",
            f"parallel={parallel}",
            *(f': "${{{name}:?must be set in this shell}}"' for name in job.secrets),
            "",
            _function("archive", f"cat {shlex.quote(str(archive))}"),
            _function("secrets", *secrets or [":"]),
            "# These three run on the hosts.",
            _function("check", *checks),
            _function("prepare", unpack_script(job), f"{start_command(job)} --help >/dev/null </dev/null"),
            _function("start", _address(address), start_script(job, agent_arguments)),
            _DRIVER,
            *([f'mkdir -p {board}/"$launch"'] if shared else []),
            "everywhere check true 'Cannot use'",
            "everywhere prepare archive 'Cannot set up'",
            _function("abandon", f'{shlex.join(abandon)} "$launch"') + "trap abandon EXIT",
            "everywhere start secrets 'Cannot start an agent on'",
            "trap - EXIT",
            *(
                [_function("await_gone", f'{shlex.join(await_gone)} "$launch"') + _KEEPER]
                if job.restart.smaller
                else []
            ),
            "",
        ]
    )


def _function(name: str, *pieces: str) -> str:
    # Not indented: a quoted value may hold newlines.
    return f"{name}() {{\n" + "".join(piece.removesuffix("\n") + "\n" for piece in pieces) + "}\n"


def _path_check(key: str, path: str) -> str:
    """Only a warning, as the site's `setup` may yet mount it, and a run that resumes reads less."""
    before_any_glob = re.sub(r"(?s)[^/]*[*?\[].*", "", path)
    warning = (
        f"warning: {key} is {path}, which this host does not have. Use a bucket or a mount that all share."
    )
    return f"test -e {shlex.quote(before_any_glob)} || printf '%s\\n' {shlex.quote(warning)}"


def _port_check(port: int) -> str:
    listening = f"grep -Eqs ':{port:04X} 0+:0000 0A' /proc/net/tcp /proc/net/tcp6"
    return f"if ((MESHRUN_PROCESS == 0)) && {listening}; then echo 'Port {port} is in use.'; exit 1; fi"


def _address(of_the_first: str | None) -> str:
    given = f"\n((MESHRUN_PROCESS)) || MESHRUN_ADDRESS={of_the_first}" if of_the_first else ""
    return f"""\
# An alias means nothing to the other hosts, so they use the address at which this login arrived.
read -r _ _ MESHRUN_ADDRESS _ <<<"$SSH_CONNECTION"
case $MESHRUN_ADDRESS in 127.* | ::1) MESHRUN_ADDRESS= ;; esac{given}"""
