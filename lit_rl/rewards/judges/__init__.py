"""A language model as a reward: its rubric, the question that it is asked, and how its answer is read."""
