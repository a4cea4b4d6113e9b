"""The step that all algorithms share: updates, micro-batches, optimisers, evaluation and metrics."""
