# A job of two nodes that share only a bucket, and that goes on after an eviction. docs/cloud.md explains it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: yolov3
data:
  WHEEL: https://example.com/yolov3_pipeline-0.1.0-py3-none-any.whl
  RECIPE: coco
  DATA: s3://bucket/shards/coco
  RUN: s3://bucket/runs/coco
---
# It gives the first node the name yolov3-0.yolov3.
apiVersion: v1
kind: Service
metadata:
  name: yolov3
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: yolov3
---
apiVersion: batch/v1
kind: Job
metadata:
  name: yolov3
spec:
  completionMode: Indexed
  completions: 2 # the number of nodes, as are parallelism and --nodes
  parallelism: 2
  backoffLimit: 100 # When the first node goes, each other node fails once too.
  podFailurePolicy:
    rules:
      - action: Ignore # An eviction is no failure.
        onPodConditions:
          - type: DisruptionTarget
      - action: FailJob # A mistake, which a new start would not mend.
        onExitCodes:
          containerName: node
          operator: In
          values: [1, 2]
  template:
    spec:
      subdomain: yolov3
      restartPolicy: Never
      terminationGracePeriodSeconds: 150 # A node allows its ranks 120 s to save.
      initContainers:
        - name: install
          image: python:3.14
          command: [sh, -ec, 'python -m venv /env; /env/bin/pip install "yolov3-pipeline[s3,gcs,onnx] @ $WHEEL"']
          envFrom:
            - configMapRef: {name: yolov3}
          volumeMounts:
            - {name: env, mountPath: /env}
      containers:
        - name: node
          image: python:3.14 # It has the C compiler that torch.compile needs.
          command:
            - /env/bin/yolov3
            - node
            - --nodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --endpoint=yolov3-0.yolov3:29400
            - $(RECIPE)
            - data.source=$(DATA)
            - run.dir=$(RUN)
          envFrom:
            - configMapRef: {name: yolov3}
            - secretRef: {name: yolov3, optional: true} # AWS_*, WANDB_API_KEY and the like
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: env, mountPath: /env}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: env
          emptyDir: {}
        - name: shared-memory # Dataloader workers pass batches through it, and the default is 64 MB.
          emptyDir: {medium: Memory}
