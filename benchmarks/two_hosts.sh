#!/bin/sh
# Run COMMAND as two MPI ranks that can reach each other only over TCP.
#
#     two_hosts.sh MPIEXEC COMMAND...
#
# Each rank has its own network namespace, host name and /dev/shm, and one virtual cable joins
# them. All of it lives in a private namespace that ends with this script, so it needs no root.
# MPIEXEC is MPICH's. The last line of output gives the bytes that the first host sent.
set -eu
PATH=$PATH:/usr/sbin:/sbin

case $1 in
--inside)
  mpiexec=$2
  shift 2
  mount -t tmpfs none /run
  ip netns add 192.0.2.1
  ip netns add 192.0.2.2
  ip link add cable netns 192.0.2.1 type veth peer name cable netns 192.0.2.2
  for host in 192.0.2.1 192.0.2.2; do
    ip -n $host address add $host/24 dev cable
    ip -n $host link set lo up
    ip -n $host link set cable up
  done
  for host in 192.0.2.1 192.0.2.2; do
    until ip -n $host link show cable | grep -q "state UP"; do sleep 0.1; done
  done
  # MPICH may be built on either library.
  export FI_PROVIDER=tcp FI_TCP_IFACE=cable UCX_TLS=tcp,self UCX_NET_DEVICES=cable
  ip netns exec 192.0.2.1 "$mpiexec" -n 2 -hosts 192.0.2.1,192.0.2.2 -localhost 192.0.2.1 \
    -launcher rsh -launcher-exec "$0" "$@"
  echo "Bytes sent: $(ip netns exec 192.0.2.1 cat /sys/class/net/cable/statistics/tx_bytes)"
  ;;
192.0.2.*)
  # mpiexec calls this in place of rsh, with a host and a line for its shell.
  host=$1
  shift
  exec ip netns exec "$host" unshare --uts --ipc \
    sh -c "hostname host${host##*.} && mount -t tmpfs none /dev/shm && exec $*"
  ;;
*)
  exec unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc \
    "$(realpath "$0")" --inside "$@"
  ;;
esac
