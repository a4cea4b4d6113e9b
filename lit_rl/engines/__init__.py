"""Rollouts from servers, or from older weights. A run with no `engine` and no `max_lag` imports none of this."""
