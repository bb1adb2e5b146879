"""One training loop, for every trainer and every kind of parallelism."""
