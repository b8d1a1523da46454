"""One model over several processes, by tensor and expert parallelism."""
