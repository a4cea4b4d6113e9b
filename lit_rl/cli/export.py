from argparse import ArgumentParser
from pathlib import Path

from lit_rl.errors import require


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser("lit-rl export", description="Write a folder that transformers or peft loads.")
    parser.add_argument("source", nargs="?", help="a checkpoint, an export, or a run: its best step, or its last")
    parser.add_argument("destination", nargs="?", help="by default the run's export/, or merged/ with --merge")
    parser.add_argument("--ckpt_path", help="the source, by the name that the other commands use")
    parser.add_argument("--output", help="the destination")
    parser.add_argument("--merge", action="store_true", help="fold a LoRA adapter into the weights")
    parser.add_argument("--dtype", help="the type of the saved weights; by default float32")
    parser.add_argument("--trust_remote_code", action="store_true", help="run code that comes with the model")
    given = parser.parse_args(args)
    source, destination = given.source, given.output or given.destination
    if given.ckpt_path:
        source, destination = given.ckpt_path, given.output or given.source
    require(source, "Say what to export: lit-rl export RUN_FOLDER [DESTINATION].")

    from lit_rl.cli.arguments import run_folder_of
    from lit_rl.cli.quiet import quieten
    from lit_rl.loading import load, locate
    from lit_rl.runs.best import best_of
    from lit_rl.runs.folder import EXPORT

    quieten()
    found = best_of(Path(source).expanduser()) or locate(source)
    destination = Path(destination or (run_folder_of(found) or found.parent) / ("merged" if given.merge else EXPORT))
    module = load(found, **({"trust_remote_code": True} if given.trust_remote_code else {}))
    module.export(destination, merge=given.merge, dtype=given.dtype)
    print(f"Exported to {destination}, from {found}")
