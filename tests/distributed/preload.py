"""What the server of forked processes imports. It computes nothing, so that it has no threads to lose in a fork."""

import gc

import peft  # noqa: F401
import torch.distributed.fsdp  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

import lit_rl.cli.app  # noqa: F401
from lit_rl.models.quantize import import_bitsandbytes

import_bitsandbytes()
gc.freeze()
