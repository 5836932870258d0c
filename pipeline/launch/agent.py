"""torchrun, as a node runs it. A killed worker cannot leave a report, so its agent leaves one for it."""

import gc
import signal

from pipeline.runtime.contract import Report

# gloo may abort when another rank has gone, and SIGTERM is how the agent stops the others.
_CONSEQUENCES = (signal.SIGABRT, signal.SIGTERM)

if __name__ == "__main__":
    gc.disable()  # Collections would take a quarter of the time of importing torch.
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    gc.freeze()
    gc.enable()
    try:
        torchrun()
    except ChildFailedError as error:
        for failure in error.failures.values():
            if failure.exitcode < 0 and -failure.exitcode not in _CONSEQUENCES:
                Report("killed", signal.Signals(-failure.exitcode).name).leave_for_node()
        raise
