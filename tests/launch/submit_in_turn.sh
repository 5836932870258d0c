#!/usr/bin/env bash
# Usage: submit_in_turn.sh COMMAND...   Runs each command, and waits for the queue to empty before the next.
set -euo pipefail
for command; do
  eval "$command"
  SECONDS=0
  while [[ -n $(squeue -h) ]]; do ((SECONDS < 90)) || { squeue; tail -n 40 ./*/logs/*; exit 1; }; sleep 0.2; done
done
