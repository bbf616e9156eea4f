#!/bin/sh
# One machine's CPUs, with MPICH or Open MPI:   ./workstation.sh resnet50 --data yours.h5
# bspmpi shares the cores out among the ranks, so the launcher need not bind them.
exec mpirun -n "${RANKS:-2}" --bind-to none python -m bspmpi.train "$@"
