# One process on one GPU, CUDA or Apple's. Without a GPU it runs on the CPU and says so.
# CUDA_VISIBLE_DEVICES chooses the GPU.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_processes: 1
mixed_precision: 'no' # train.precision decides
