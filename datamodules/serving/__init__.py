"""From `Example`s to tokens, and from those to each rank's batches."""
