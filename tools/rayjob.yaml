# A RayJob for KubeRay 1.6 or later, with token authentication. Give it an image that has nemo-rl-moe installed, and a claim that
# every pod can write to. A retry resumes from the checkpoints there.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: nemo-rl-moe
spec:
  entrypoint: >-
    nemo-rl-moe train grpo-qwen3-30ba3b-4n8g
    checkpointing.enabled=true logger.log_dir=/shared/logs/qwen3-30b
    cluster.max_restarts=3 cluster.placement_timeout_seconds=1800
  shutdownAfterJobFinishes: true
  backoffLimit: 2
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              env: &env
                - {name: HF_HOME, value: /shared/huggingface}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              resources:
                limits: {cpu: "16", memory: 64Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - {name: shared, persistentVolumeClaim: {claimName: YOUR_CLAIM}}
            - {name: shm, emptyDir: {medium: Memory}}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                env: *env
                resources:
                  limits: {cpu: "64", memory: 1000Gi, nvidia.com/gpu: 8}
                volumeMounts: *mounts
            volumes: *volumes
