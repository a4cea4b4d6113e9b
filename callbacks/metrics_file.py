import csv
import io
from pathlib import Path

from lightning import Trainer

from lit_rl.algorithms.base import Algorithm
from lit_rl.callbacks.recorder import Recorder, is_partial
from lit_rl.runs.folder import METRICS, read_metrics, replacing, whole_lines, writing


class MetricsLogger(Recorder):
    """Writes `metrics.csv` in the run folder: a row for each step, and one for each validation.

    Unlike Lightning's CSVLogger it goes on in the same file after a resume, with no gap and no repeat. With
    `num_sanity_val_steps=-1` the untrained model's validation is the row of step 0.
    """

    files = (METRICS,)

    def record(self, trainer: Trainer, module: Algorithm, split: str) -> None:
        if is_partial(trainer):
            return
        # What a subclass logs with `self.log` is in the Trainer's metrics, beside those of the other splits.
        others = ("val/", "test/", "train/", "time/", "step")
        logged = trainer.callback_metrics
        own = {k: v for k, v in logged.items() if k.startswith(f"{split}/") or not k.startswith(others)}
        row = {"step": module.finished_steps} | {k: float(v) for k, v in (own | module.latest_metrics).items()}
        path = self.folder(trainer) / METRICS
        header = next(csv.reader(line.decode() for line in whole_lines(path)), [])
        if row.keys() <= set(header):
            with writing(path), path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, header).writerow(row)
        else:
            _write(path, [*read_metrics(path), row])

    def rewind(self, trainer: Trainer, step: int) -> None:
        path = self.folder(trainer) / METRICS
        if path.exists():
            _write(path, [row for row in read_metrics(path) if row["step"] <= step])


def _write(path: Path, rows: list[dict[str, float]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, ["step", *sorted({name for row in rows for name in row} - {"step"})])
    writer.writeheader()
    writer.writerows(rows)
    with replacing(path) as file:
        file.write(text.getvalue().encode())
