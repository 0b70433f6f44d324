"""Results on disk, so that an interrupted benchmark continues, and tables on the screen."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any


class Results:
    """One JSON file per run: runs in several processes can share a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def get(self, settings: dict[str, Any], run: Callable[[], Any]) -> Any:
        """The stored result for these settings, from `run` if there is none yet."""
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        path = self.folder / f"{digest[:16]}.json"
        if not path.exists():
            unfinished = path.with_suffix(".partial")
            unfinished.write_text(json.dumps({"settings": settings, "result": run()}))
            unfinished.replace(path)
        return json.loads(path.read_text())["result"]


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
