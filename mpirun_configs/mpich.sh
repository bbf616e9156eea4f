#!/bin/sh
# Several hosts with MPICH:   INTERFACE=ib0 ./mpich.sh resnet50 --data yours.h5
# Every host needs ssh without a password, and Python, this folder and the data at the same paths.
set -eu
HOSTS=${HOSTS:-$(dirname "$0")/mpich.hosts}
INTERFACE=${INTERFACE:-eth0}

# MPICH passes these on: to libfabric or UCX, whichever it uses, and to NCCL.
# For InfiniBand's own protocol under UCX, name the port instead: UCX_NET_DEVICES=mlx5_0:1.
export FI_TCP_IFACE="$INTERFACE" NCCL_SOCKET_IFNAME="$INTERFACE"
export UCX_NET_DEVICES="${UCX_NET_DEVICES:-$INTERFACE}"

# Ranks go to a host's NUMA nodes in turn, so give each host a multiple of their number.
exec mpirun -f "$HOSTS" -iface "$INTERFACE" -bind-to numa \
  "$(command -v python)" -m bspmpi.train "$@"
