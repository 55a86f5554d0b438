#!/usr/bin/env bash
# Runs a Slurm cluster of two nodes, with its state in the folder $1, until stdin closes.
# Start it as process 1 of new network, mount, UTS and PID namespaces. It prints a line once it is ready.
set -euo pipefail
state=$1

# Slurm resolves names with AI_ADDRCONFIG, which finds nothing while 127.0.0.1 is the only address.
ip link set lo up
echo "127.0.0.1 localhost login" >"$state/hosts"
for n in 1 2; do
  ip address add "127.0.1.$n/8" dev lo
  echo "127.0.1.$n node$n" >>"$state/hosts"
  mkdir "$state/node$n"
done
mount --bind "$state/hosts" /etc/hosts
hostname login

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=meshrun
SlurmctldHost=login
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10  # How long a requeued job waits.
StateSaveLocation=$state
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/%n.pid
SlurmdSpoolDir=$state/%n
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
TaskPlugin=task/none
ProctrackType=proctrack/linuxproc
KillWait=600  # Longer than any test, so that a worker left to it shows as a hang.
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=node[1-2] Port=[6821-6822] CPUs=16 RealMemory=1024
PartitionName=main Nodes=ALL Default=YES State=UP
CONF

within_a_minute() {
  for _ in {1..200}; do "$@" &>/dev/null </dev/null && return; sleep 0.3; done
  tail "$state"/*.log >&2
  return 1
}
idle() { [[ $(sinfo --noheader --states=idle --responding --format=%D) == 2 ]]; }

setsid --fork slurmctld -D &>"$state/controller.log" </dev/null
within_a_minute scontrol show partition main
for node in node1 node2; do
  setsid --fork unshare --uts sh -c "hostname $node; exec slurmd -D -N $node" &>"$state/$node.log" </dev/null
done
within_a_minute idle
echo ready
read -r || true
