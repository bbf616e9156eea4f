#!/bin/sh
# Several hosts with Open MPI:   INTERFACE=ib0 ./openmpi.sh resnet50 --data yours.h5
# Every host needs ssh without a password, and Python, this folder and the data at the same paths.
set -eu
HOSTS=${HOSTS:-$(dirname "$0")/openmpi.hosts}
INTERFACE=${INTERFACE:-eth0}

# Ranks go to a host's NUMA nodes in turn, so give each host a multiple of their number.
# Open MPI passes on only the variables that -x names.
exec mpirun --hostfile "$HOSTS" --map-by numa --bind-to numa \
  --mca btl_tcp_if_include "$INTERFACE" -x NCCL_SOCKET_IFNAME="$INTERFACE" \
  "$(command -v python)" -m bspmpi.train "$@"
