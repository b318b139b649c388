"""torchrun itself, less the long report with which it would bury a worker's own error."""

import logging
import sys

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main

logging.disable(logging.ERROR)
try:
    main()
except ChildFailedError as error:
    rank, failure = error.get_first_failure()
    if failure.exitcode < 0:
        print(f"process {rank} was killed by {failure.signal_name()}", file=sys.stderr)
    sys.exit(1)
