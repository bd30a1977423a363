# For KubeRay 1.6 or newer. Replace the image; docs/clusters.md has the steps.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rloom-tldr
spec:
  entrypoint: rloom rloo --config /opt/rloom/configs/tldr-1b.yaml --output_dir /shared/runs/tldr
  # Fixed, so that the preStop hooks can name the job.
  jobId: rloom
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "300"
  # Idle GPUs cost money, and the results are on the shared volume.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # The operator makes a secret with a new token, and gives it to every pod.
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        # The head runs the coordinator and no workers.
        num-cpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          # Longer than RAY_JOB_STOP_WAIT_TIME_S, as the preStop hook runs within it.
          terminationGracePeriodSeconds: 360
          containers:
            - name: ray-head
              image: &image YOUR_REGISTRY/rloom:YOUR_TAG
              env: &env
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: huggingface, key: token, optional: true}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
              # Kubernetes signals Ray, not the job. This holds that signal back until the job has ended.
              lifecycle:
                preStop:
                  exec:
                    command: [ray, job, stop, "--address=http://127.0.0.1:8265", rloom]
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: rloom-shared}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 360
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env: *env
                # For InfiniBand or RoCE, remove both `#RDMA ` marks, and use your device plugin's name for the
                # resource. A cluster without them would never schedule the pod, or might refuse the capability.
                resources:
                  requests: {cpu: "32", memory: 256Gi, nvidia.com/gpu: 8}
                  limits:
                    cpu: "32"
                    memory: 256Gi
                    nvidia.com/gpu: 8
                    #RDMA rdma/rdma_shared_device_a: 1
                # It lifts the limit on pinned memory, which a pod cannot set.
                #RDMA securityContext: {capabilities: {add: [IPC_LOCK]}}
                volumeMounts: *mounts
                # The weights are here, so the pod must outlive the job's actors. It watches their processes, since
                # the head's service may be gone already. KubeRay sets FQ_RAY_IP to that service's name.
                lifecycle:
                  preStop:
                    exec:
                      command:
                        - bash
                        - -c
                        - |
                          timeout 30 ray job stop --no-wait --address="http://$FQ_RAY_IP:8265" rloom
                          while pgrep -f '^ray::([A-Za-z]+Actor|[a-z_]+[.][a-z_]+)' >/dev/null; do sleep 1; done
            volumes: *volumes
