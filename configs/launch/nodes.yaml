# DDP over several machines. On each, add --machine_rank, --main_process_ip, and the total --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
use_cpu: false
