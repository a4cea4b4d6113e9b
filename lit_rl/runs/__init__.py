"""What a run leaves behind, and how its ranks agree: checkpoints, exports and resuming."""
