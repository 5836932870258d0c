#!/bin/sh
# Scores a run's new models as a SLURM job. It takes the arguments of `yolov3 eval`. From the project's folder:
#   sbatch --gpus=1 launch/evaluate.sbatch runs/NAME
#   sbatch --gpus=1 launch/evaluate.sbatch --watch --patience 3600 runs/NAME    # follows the run, across requeues
#SBATCH --ntasks=1
#SBATCH --requeue
exec "${YOLOV3:-.venv/bin/yolov3}" eval "$@"
