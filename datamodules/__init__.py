"""Data modules. A task only maps its rows to `Example`s; the algorithm says what to make of them."""

from lit_rl.datamodules.imdb import IMDBDataModule
from lit_rl.datamodules.randomwalks import RandomWalksDataModule
from lit_rl.datamodules.text import TextDataModule

__all__ = ["IMDBDataModule", "RandomWalksDataModule", "TextDataModule"]
