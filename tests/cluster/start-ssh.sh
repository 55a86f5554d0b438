#!/usr/bin/env bash
# start-ssh.sh SSHD STATE: serves the hosts ash and birch until standard input closes.
# Run it as the first process of new network, mount and PID namespaces. STATE/bin/ssh is a client for them.
set -euo pipefail
[[ $$ == 1 ]] || { echo "$0 replaces system files, so it needs namespaces of its own." >&2; exit 2; }
sshd=$1 state=$2
cd "$state"
mkdir bin unshared

echo "127.0.0.1 localhost $HOSTNAME
192.0.2.1 ash
192.0.2.2 birch" >hosts
echo "root:*:0:0::$state:/bin/sh
sshd:*:65533:65533::/run/sshd:/bin/false" >passwd
for file in hosts passwd; do mount --bind $file /etc/$file; done
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd
ip link set lo up

for key in server client; do ssh-keygen -q -t ed25519 -N '' -f $key; done
echo "* $(<server.pub)" >known
cat >config <<END
IdentityFile $state/client
IdentityAgent none
UserKnownHostsFile $state/known
Host first
  HostName ash
END
printf '#!/bin/sh\nexec %s -F %s "$@"\n' "$(command -v ssh)" "$state/config" >bin/ssh
chmod +x bin/ssh

for host in ash birch; do
  ip address add "$(awk "/ $host/ {print \$1}" hosts)/32" dev lo
  mkdir $host
  cat >$host.conf <<END
ListenAddress $host
HostKey $state/server
AuthorizedKeysFile $state/client.pub
StrictModes no
PidFile none
SetEnv HOME=$state/$host NO_GCE_CHECK=true AWS_EC2_METADATA_DISABLED=true
END
  # Birch alone has a disk of its own at `unshared`.
  unshare --uts --mount sh -ec "
    hostname $host
    [ $host = ash ] || mount -t tmpfs none unshared
    exec $sshd -D -e -f $state/$host.conf" </dev/null &>$host.log &
  until bin/ssh -o BatchMode=yes $host true </dev/null 2>/dev/null; do
    kill -0 $! && ((SECONDS < 60)) || { cat $host.log >&2; exit 1; }
    sleep 0.1
  done
done

echo ready
# While it waits for a child, bash also reaps the orphans that come to the first process.
cat >/dev/null
