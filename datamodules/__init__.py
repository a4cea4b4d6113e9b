"""Data modules. A task only maps its rows to `Example`s; the algorithm says what to make of them."""

from lit_rl.datamodules.tasks.api_prompts import APIPromptsDataModule
from lit_rl.datamodules.tasks.calculator import CalculatorDataModule, calculator, exact_answer
from lit_rl.datamodules.tasks.guess_number import GuessNumber, GuessNumberDataModule, guess_policy, guess_tokenizer
from lit_rl.datamodules.tasks.imdb import IMDBDataModule
from lit_rl.datamodules.tasks.randomwalks import RandomWalksDataModule, walk_policy, walk_tokenizer
from lit_rl.datamodules.tasks.sst import SSTDataModule
from lit_rl.datamodules.tasks.tweets import TweetsDataModule
from lit_rl.datamodules.text import TextDataModule

__all__ = [
    "APIPromptsDataModule",
    "CalculatorDataModule",
    "GuessNumber",
    "GuessNumberDataModule",
    "IMDBDataModule",
    "RandomWalksDataModule",
    "SSTDataModule",
    "TextDataModule",
    "TweetsDataModule",
    "calculator",
    "exact_answer",
    "guess_policy",
    "guess_tokenizer",
    "walk_policy",
    "walk_tokenizer",
]
