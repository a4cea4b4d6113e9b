"""Makes CHANGELOG.md, which lies outside this folder, a page of the built manual."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files


def on_files(files: Files, config: MkDocsConfig) -> None:
    text = (Path(__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "changelog.md", content=text.replace("](docs/", "](")))


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace("../CHANGELOG.md", "changelog.md")
