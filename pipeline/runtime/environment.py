"""What a launcher tells its workers. It imports nothing heavy, so that a node starts at once."""

STORE_DIR = "YOLOV3_STORE_DIR"  # Local ranks meet through a file here, so that no port is opened to others.
CORES_PER_RANK = "YOLOV3_CORES_PER_RANK"  # when several nodes share one machine
NODE_NAME = "YOLOV3_NODE_NAME"  # for messages
LIFELINE = "YOLOV3_LIFELINE"  # The launcher holds standard input open, so its end is seen even when it was killed.
