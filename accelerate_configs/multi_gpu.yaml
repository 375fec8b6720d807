# One process for each GPU of this machine, with DDP over NCCL. Without a GPU it runs on the CPU and says so.
# On several machines it needs more flags: see docs/cluster.md.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: auto # every GPU, or every core if there is none; --num_processes overrides it
main_process_port: 0 # a free port, so that two jobs on one machine do not collide
mixed_precision: 'no' # train.precision decides
