"""Data modules. A task only maps its rows to `Example`s; the algorithm says what to make of them."""

from lit_rl.datamodules.api_prompts import APIPromptsDataModule
from lit_rl.datamodules.imdb import IMDBDataModule
from lit_rl.datamodules.randomwalks import RandomWalksDataModule, walk_policy, walk_tokenizer
from lit_rl.datamodules.sst import SSTDataModule
from lit_rl.datamodules.text import TextDataModule
from lit_rl.datamodules.tweets import TweetsDataModule

__all__ = [
    "APIPromptsDataModule",
    "IMDBDataModule",
    "RandomWalksDataModule",
    "SSTDataModule",
    "TextDataModule",
    "TweetsDataModule",
    "walk_policy",
    "walk_tokenizer",
]
