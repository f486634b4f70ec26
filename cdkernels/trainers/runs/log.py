import functools
import json
from pathlib import Path
from typing import Any

from cdkernels._files import write_text

Record = dict[str, Any]


class Log:
    """metrics.jsonl and TensorBoard's events. A resumed run writes both anew from its checkpoints."""

    def __init__(self, folder: Path, tensorboard: bool) -> None:
        self._folder, self._tensorboard, self._written = folder, tensorboard, 0

    @functools.cached_property
    def _events(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        for stale in self._folder.glob("tensorboard/events.out.tfevents.*"):
            stale.unlink()
        return SummaryWriter(str(self._folder / "tensorboard"))

    def close(self) -> None:
        if writer := vars(self).pop("_events", None):
            writer.close()

    def write(self, history: list[Record]) -> None:
        write_text(self._folder / "metrics.jsonl", "".join(json.dumps(r) + "\n" for r in history))
        if not self._tensorboard:
            return
        for record in history[self._written :]:
            for name, value in record.items():
                if name not in ("stage", "epoch"):
                    self._events.add_scalar(f"{record['stage']}/{name}", value, record["epoch"])
        self._events.flush()
        self._written = len(history)
