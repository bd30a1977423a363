# One image for the head and the workers. From the repository's root: docker build --file cluster/Dockerfile .
# No CUDA base is needed: torch's wheel brings the libraries, the host brings the driver, and rloom builds no
# DeepSpeed op.
FROM python:3.11-slim-bookworm

# g++ is for Triton, which compiles its launchers at run time. `ray up` needs ssh and rsync, KubeRay's probes wget,
# and the RayJob's preStop hook pgrep. NCCL loads libibverbs and its providers for InfiniBand and RoCE, and without
# them silently takes TCP. The versions are open because Debian withdraws the ones it has replaced.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client procps rsync wget \
        ibverbs-providers ibverbs-utils libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

# GKE mounts the driver in /usr/local/nvidia, and leaves it to the image to look there. A login shell resets PATH.
# NVIDIA_VISIBLE_DEVICES stays unset, or a pod that asked for no GPU would get all of its host's.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN echo "export PATH=\$PATH:/usr/local/nvidia/bin" > /etc/profile.d/nvidia.sh

WORKDIR /opt/rloom

# Torch is several GB, so it gets a layer that a code edit leaves alone.
COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt torch

# Into the system's Python, since `ray up` and KubeRay start Ray from a login shell, which resets PATH.
COPY . .
RUN DS_BUILD_OPS=0 DS_ACCELERATOR=cpu pip install --no-cache-dir --constraint constraints.txt \
    '.[quantization,math,s3,tensorboard,wandb,mlflow,comet]'

# With --build-arg VLLM=1, vLLM gets an environment of its own, since it pins another torch.
ARG VLLM=0
RUN if [ "$VLLM" = 1 ]; then \
        python -m venv /opt/vllm \
        && DS_BUILD_OPS=0 DS_ACCELERATOR=cpu /opt/vllm/bin/pip install --no-cache-dir \
            --constraint constraints-vllm.txt '.[vllm]'; \
    fi

# No USER and no ENTRYPOINT: `ray up` mounts a token that only its owner and root can read, and runs `bash`.
CMD ["rloom", "--help"]
