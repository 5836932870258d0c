# A W&B sweep. Set data.source, then from the project's folder:
#   .venv/bin/wandb sweep launch/sweep.yaml
#   .venv/bin/wandb agent ENTITY/PROJECT/SWEEP_ID
# A parameter is any config key. Each trial gets a run folder of its own.
program: launch/train.py
command: [.venv/bin/python, "${program}", --recipe=quick, "${args_no_hyphens}"]
method: bayes
metric: { name: AP, goal: maximize }
run_cap: 20
parameters:
  data.source: { value: scenes }
  train.epochs: { value: 10 }
  optimizer.lr: { distribution: log_uniform_values, min: 0.001, max: 0.02 }
  augment.scale: { min: 0.1, max: 0.6 }
  loss.box: { values: [2.5, 5, 10] }
