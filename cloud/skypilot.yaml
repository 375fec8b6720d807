# A managed spot job. When its machines are taken away, SkyPilot rents others, and the run goes on from its bucket:
#   sky jobs launch cloud/skypilot.yaml --num-nodes 2 --env RUN_DIR=s3://BUCKET/runs/big --env ARGS='train.steps=100000'
name: train
workdir: .
num_nodes: 1

resources:
  accelerators: A100:8
  use_spot: true
  disk_size: 256 # GB, for the data that is read and a few checkpoints
  job_recovery:
    max_restarts_on_errors: 5 # such as when memory runs out

envs:
  RUN_DIR: # a URL that the machines may write to
  ARGS: "" # for train.py, such as --config configs/mine.yaml distributed.fsdp=true

setup: |
  set -e
  uv venv --python 3.12 --seed --allow-existing .venv
  .venv/bin/pip install --quiet --constraint constraints.txt --editable '.[s3,gcs]'

run: |
  set -ef
  source .venv/bin/activate
  processes=$((SKYPILOT_NUM_NODES * (SKYPILOT_NUM_GPUS_PER_NODE > 0 ? SKYPILOT_NUM_GPUS_PER_NODE : 1)))
  config=$([ $processes = 1 ] && echo single_gpu || echo multi_node)
  accelerate launch --config_file accelerate_configs/$config.yaml \
    --num_machines "$SKYPILOT_NUM_NODES" --num_processes $processes --machine_rank "$SKYPILOT_NODE_RANK" \
    --main_process_ip "$(echo "$SKYPILOT_NODE_IPS" | head -n 1)" --main_process_port "${PORT:-29500}" \
    train.py train.micro_batch_size=auto $ARGS "run.dir=$RUN_DIR"
  # A run that was asked to stop ends with status 0 too, but the job is not done.
  python -c 'import fsspec, json, sys; sys.exit(json.load(fsspec.open(sys.argv[1]).open())["status"] != "finished")' \
    "${RUN_DIR%/}/summary.json"
