"""What a run is told: its options, backend names, and the variables of Bazel and of ranks."""
