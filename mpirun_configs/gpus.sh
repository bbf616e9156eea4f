#!/bin/sh
# A rank for each of this machine's GPUs:   ./gpus.sh resnet50 --data yours.h5 --precision bf16
# Each rank takes a GPU by itself. CUDA_VISIBLE_DEVICES=2,3 RANKS=2 picks some of them.
set -eu
RANKS=${RANKS:-$(nvidia-smi --list-gpus | wc -l)}
exec mpirun -n "$RANKS" --bind-to none python -m bspmpi.train "$@"
