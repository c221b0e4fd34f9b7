"""tqdm, for one process."""

import threading

from tqdm import tqdm

# Its own lock spans processes. That starts a helper process, which reports a leak after a kill.
tqdm.set_lock(threading.RLock())

__all__ = ["tqdm"]
