# FSDP2: weights, gradients, optimizer state and the EMA are sharded over the processes, on GPUs or on the CPU.
# Each key that `accelerate config` writes is obeyed or refused by name: see docs/large-models.md.
# On several machines it needs more flags: see docs/cluster.md.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_activation_checkpointing: false # true recomputes each block in the backward pass, to save memory
num_processes: auto # every GPU, or every core if there is none; --num_processes overrides it
main_process_port: 0 # a free port, so that two jobs on one machine do not collide
mixed_precision: 'no' # train.precision decides
