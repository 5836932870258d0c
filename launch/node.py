"""One node of a job, for a scheduler that starts Python files. It takes the arguments of `yolov3 node`.

Run it once on each node, with the same arguments but for --node-rank:

    python launch/node.py --nodes=4 --node-rank=$N --endpoint=10.0.0.1:29400 coco data.source=shards/coco
"""

import sys

from pipeline.cli import main

if __name__ == "__main__":
    sys.exit(main(["node", *sys.argv[1:]]))
