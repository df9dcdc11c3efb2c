"""Keep each run's result in a file, so that a long benchmark can be stopped and continued."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import peers
from .cases import Case

FOLDER = Path(os.environ.get("HF_MTL_RESULTS", "runs/quality"))
RATES = {"tiny": (1e-4, 3e-4, 1e-3), "minilm": (5e-5, 1.5e-4, 4e-4), "distilbert": (2e-5, 5e-5, 1.5e-4)}


def remembered(run: Callable[..., Any], *arguments: Any) -> Any:
    key = repr((run.__name__, *arguments))
    path = FOLDER / f"{run.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        result = run(*arguments)
        FOLDER.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"run": key, "result": result}))
    return json.loads(path.read_bytes())["result"]


def tuned_stock(model: str, case: Case, seed: int) -> dict[str, float]:
    """At the best of three learning rates, on the first seed's validation score."""
    rate = max(RATES[model], key=lambda rate: remembered(peers.stock, model, case, 0, rate)["validation"])
    return remembered(peers.stock, model, case, seed, rate)
