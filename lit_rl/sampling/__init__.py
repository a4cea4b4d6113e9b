"""Decoding settings and the sampler."""

from lit_rl.sampling.settings import Sampling

__all__ = ["Sampling"]
