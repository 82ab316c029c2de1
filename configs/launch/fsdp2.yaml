# FSDP2: shards the weights, gradients and optimizer state of each block over the GPUs of one machine.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: "no"
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
