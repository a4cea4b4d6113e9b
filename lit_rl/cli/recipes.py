from argparse import ArgumentParser

from lit_rl.recipes import recipes


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser("lit-rl recipes", description="Run a recipe with `lit-rl fit --config NAME`.")
    parser.add_argument("name", nargs="?", choices=list(recipes()), metavar="NAME", help="print this recipe")
    chosen = parser.parse_args(args).name
    if chosen:
        print(recipes()[chosen].read_text(encoding="utf-8"), end="")
        return
    width = max(map(len, recipes())) + 2
    for name, path in recipes().items():
        print(f"{name:{width}}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
