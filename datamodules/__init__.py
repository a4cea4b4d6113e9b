"""Data modules. A task only maps its rows to `Example`s; the algorithm says what to make of them."""

from typing import TYPE_CHECKING

from lit_rl.lazy import on_first_use

if TYPE_CHECKING:
    from lit_rl.datamodules.tasks.api_prompts import APIPromptsDataModule as APIPromptsDataModule
    from lit_rl.datamodules.tasks.calculator import CalculatorDataModule as CalculatorDataModule
    from lit_rl.datamodules.tasks.calculator import calculator as calculator
    from lit_rl.datamodules.tasks.calculator import exact_answer as exact_answer
    from lit_rl.datamodules.tasks.guess_number import GuessNumber as GuessNumber
    from lit_rl.datamodules.tasks.guess_number import GuessNumberDataModule as GuessNumberDataModule
    from lit_rl.datamodules.tasks.guess_number import guess_policy as guess_policy
    from lit_rl.datamodules.tasks.guess_number import guess_tokenizer as guess_tokenizer
    from lit_rl.datamodules.tasks.imdb import IMDBDataModule as IMDBDataModule
    from lit_rl.datamodules.tasks.randomwalks import RandomWalksDataModule as RandomWalksDataModule
    from lit_rl.datamodules.tasks.randomwalks import walk_policy as walk_policy
    from lit_rl.datamodules.tasks.randomwalks import walk_tokenizer as walk_tokenizer
    from lit_rl.datamodules.tasks.shapes import ShapesDataModule as ShapesDataModule
    from lit_rl.datamodules.tasks.shapes import right_count as right_count
    from lit_rl.datamodules.tasks.sst import SSTDataModule as SSTDataModule
    from lit_rl.datamodules.tasks.tweets import TweetsDataModule as TweetsDataModule
    from lit_rl.datamodules.text import TextDataModule as TextDataModule

__all__, __getattr__, __dir__ = on_first_use(__name__)
