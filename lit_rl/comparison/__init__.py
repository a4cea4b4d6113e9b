"""What `lit-rl compare` makes of two models' responses: measures with intervals, a verdict and a page."""
