"""Collects garbage rarely, in pytest and in the workers that it starts: sweeping torch's many objects is slow."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
