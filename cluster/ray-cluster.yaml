# For `ray up`, on machines that you reach by SSH. Replace every YOUR_ value; docs/clusters.md has the steps.
cluster_name: rloom

# `ray up` copies your token to the head, and the head copies it to the workers.
auth_mode: token

provider:
  type: local
  head_ip: YOUR_HEAD_ADDRESS
  worker_ips: [YOUR_WORKER_ADDRESS]

auth:
  ssh_user: YOUR_USER
  # The head gets a copy, with which it sets up the workers. Use a key that opens nothing else.
  ssh_private_key: ~/.ssh/YOUR_KEY

docker:
  image: YOUR_REGISTRY/rloom:YOUR_TAG
  container_name: rloom
  run_options:
    - --volume=/shared:/shared
    - --ulimit=nofile=65536:65536
    # For InfiniBand and RoCE. Each machine's shell evaluates the test, since Docker refuses a device that is missing.
    - $(test -d /dev/infiniband && echo --device=/dev/infiniband)
    # NCCL pins memory for RDMA.
    - --ulimit=memlock=-1
    - --cap-add=IPC_LOCK
    # Also for jobs that are submitted without configs/runtime-env.yaml.
    - --env=RAY_JOB_STOP_WAIT_TIME_S=300
  # Remove this line if the head has no GPU.
  head_run_options: [--gpus=all]
  worker_run_options: [--gpus=all]

# For gated models, send the file that `hf auth login` wrote:
#   file_mounts: {~/.cache/huggingface/token: ~/.cache/huggingface/token}
file_mounts: {}

# The dashboard stays on the head's loopback, where `ray dashboard` reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
