#!/usr/bin/env bash
# Runs a Kubernetes API server, with its state in the folder $1 and its programs in $2, until stdin closes.
# Start it as process 1 of new network and PID namespaces. It prints a line once it is ready.
# There are no controllers and no nodes: objects are validated and stored, and nothing runs.
set -euo pipefail
crd=$(realpath "$(dirname "$0")/jobset-crd.yaml")
cd "$1"
export PATH=$2:$PATH KUBECONFIG=$1/kubeconfig KUBECACHEDIR=$1/cache
ip link set lo up

openssl genrsa -out signing.key 2048
echo "test-token,tester,1,system:masters" >tokens.csv
cat >kubeconfig <<CONF
{apiVersion: v1, kind: Config, current-context: test,
 contexts: [{name: test, context: {cluster: test, user: tester}}],
 users: [{name: tester, user: {token: test-token}}],
 clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: tls/apiserver.crt}}]}
CONF

etcd --data-dir etcd --unsafe-no-fsync &>etcd.log &
# Endpoints may not hold a loopback address, and no controller makes service accounts or finds a node ready.
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=tls --token-auth-file=tokens.csv \
  --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
  --disable-admission-plugins=ServiceAccount,TaintNodesByCondition --allow-privileged \
  --service-cluster-ip-range=10.0.0.0/24 \
  --service-account-issuer=test --service-account-{signing-,}key-file=signing.key &>server.log &

within_two_minutes() {
  for _ in {1..120}; do "$@" &>/dev/null </dev/null && return; sleep 1; done
  tail ./*.log >&2
  return 1
}
within_two_minutes kubectl get --raw /readyz
kubectl create --filename "$crd" >&2
within_two_minutes kubectl get jobsets
echo ready
read -r || true
