# DDP over several machines. Run this on each, with its own --machine_rank, in a folder that all of them share:
#   accelerate launch --config_file accelerate_configs/multi_node.yaml \
#     --main_process_ip FIRST_MACHINE --machine_rank 0 train.py run.dir=runs/big
# For FSDP, add distributed.fsdp=true. Under SLURM, use slurm/train.sbatch instead.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 2 # over all machines, so 16 for two with eight GPUs each
machine_rank: 0
main_process_ip: 127.0.0.1 # the machine of rank 0, as the others reach it
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: 'no' # train.precision decides
