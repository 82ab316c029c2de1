# DDP on the GPUs of one machine: accelerate launch --config_file configs/launch/ddp.yaml --num_processes 8 ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
use_cpu: false
