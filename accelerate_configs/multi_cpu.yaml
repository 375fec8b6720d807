# Two CPU processes in one gloo group, to try distributed training anywhere.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU # this only selects the torchrun launcher; MULTI_CPU starts one process without MPI
gpu_ids: '-1,-1' # hides the GPUs
num_processes: 2 # --num_processes overrides it
main_process_port: 0 # a free port, so that two jobs on one machine do not collide
mixed_precision: 'no' # train.precision decides
