"""Episodes that a user's own agent plays through an OpenAI-compatible endpoint. Only a run with `agent` loads this."""
