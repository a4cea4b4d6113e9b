"""What the server of forked processes imports. It computes nothing, so that it has no threads to lose in a fork."""

import gc

import lightning.pytorch.cli  # noqa: F401
import peft  # noqa: F401
import torch.distributed.fsdp  # noqa: F401
from transformers import AutoModelForCausalLM, GPT2LMHeadModel  # noqa: F401

gc.freeze()
