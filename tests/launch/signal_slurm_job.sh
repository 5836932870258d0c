#!/usr/bin/env bash
# Usage: signal_slurm_job.sh RUN SUBMIT-COMMAND...   Warns the training job as a time limit would, and waits for the queue to empty.
set -euo pipefail
run=$1
shift
until_true() { until eval "$1"; do ((SECONDS < 240)) || { squeue; tail -n 40 "$run"/logs/*; exit 1; }; sleep 0.2; done; }

job=$("$@" | sed -n 's/^Queued job \([0-9]*\).*/\1/p')
until_true '[[ -s $run/metrics.jsonl ]]'
scancel --batch --signal=USR1 "$job"
until_true '[[ $(squeue -h -j $job -o %r) == BeginTime ]]'
scontrol update job "$job" StartTime=now+3 # SLURM would hold a requeued job for two minutes.
until_true '[[ -z $(squeue -h) ]]'
