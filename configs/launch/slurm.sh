#!/usr/bin/env bash
# sbatch configs/launch/slurm.sh --config billion --out runs/billion --resume runs/billion
# With --resume equal to --out, the same command starts or resumes the run. The directory must be on a shared disk.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
set -euo pipefail

# SIGTERM arrives 600 seconds before the time limit. By default torchrun kills its workers 30 seconds later, which can
# interrupt the checkpoint. torch 2.11 ignores this variable.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-570}

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# The rank is read on each node, hence the inner shell.
srun bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file configs/launch/fsdp2.yaml \
  --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
  --main_process_ip "$first_node" --main_process_port 29500 \
  train/gpt.py "$@"
