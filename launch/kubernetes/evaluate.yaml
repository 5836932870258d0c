# Scores the new models of the run that train.yaml names, every hour.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: yolov3-evaluate
spec:
  schedule: 0 * * * *
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 1
      template:
        spec:
          restartPolicy: Never
          initContainers:
            - name: install
              image: python:3.14
              command: [sh, -ec, 'python -m venv /env; /env/bin/pip install "yolov3-pipeline[s3,gcs,onnx] @ $WHEEL"']
              envFrom:
                - configMapRef: {name: yolov3}
              volumeMounts:
                - {name: env, mountPath: /env}
          containers:
            - name: evaluate
              image: python:3.14
              command: [/env/bin/yolov3, eval, $(RUN)]
              envFrom:
                - configMapRef: {name: yolov3}
                - secretRef: {name: yolov3, optional: true}
              resources:
                limits:
                  nvidia.com/gpu: 1
              volumeMounts:
                - {name: env, mountPath: /env}
          volumes:
            - name: env
              emptyDir: {}
