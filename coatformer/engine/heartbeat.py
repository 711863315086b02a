"""Log messages from a background thread, during work that reports no progress itself."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

logger = logging.getLogger(__name__)

FIRST_INTERVAL_SECONDS, INTERVAL_SECONDS = 4.0, 30.0


@contextmanager
def log_heartbeat(format_message: Callable[[float], str]) -> Iterator[None]:
    """Log `format_message(elapsed_seconds)` after `FIRST_INTERVAL_SECONDS`, and then every `INTERVAL_SECONDS`."""
    start_time, is_done = time.monotonic(), threading.Event()

    def log_until_done() -> None:
        timeout = FIRST_INTERVAL_SECONDS
        while not is_done.wait(timeout):
            with tqdm.external_write_mode():
                logger.info(format_message(time.monotonic() - start_time))
            timeout = INTERVAL_SECONDS

    thread = threading.Thread(target=log_until_done, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
