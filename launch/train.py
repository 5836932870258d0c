"""A training script to copy and change. sweep.yaml runs it for each trial.

python launch/train.py --recipe=finetune data.source=path/to/dataset train.minutes=10
"""

import argparse
import logging

import pipeline

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="finetune")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pipeline").setLevel(logging.INFO)

    overrides = dict(setting.split("=", 1) for setting in arguments.settings)
    run = pipeline.train(arguments.recipe, overrides, nodes=arguments.nodes)
    print(f"AP {pipeline.evaluate(run)['AP']} from {run.best_model}")
