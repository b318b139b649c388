"""torchrun itself, less the long reports with which it would bury the cause of a failure."""

import logging
import sys

from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.run import main

logging.disable(logging.ERROR)
try:
    main()
except ChildFailedError as error:
    rank, failure = error.get_first_failure()
    if failure.exitcode < 0:
        print(f"process {rank} was killed by {failure.signal_name()}", file=sys.stderr)
    sys.exit(1)
except (DistError, RendezvousError) as error:
    cause = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
    sys.exit(
        f"error: the nodes could not meet, or lost node 0: {cause}\n"
        "Start every node, and check that launch.address is node 0's, with a port that is free."
    )
