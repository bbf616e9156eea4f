"""Trains each zoo model on the demo set, on two ranks, with no other option."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from bspmpi.models import ZOO

print("| model | validation accuracy | seconds |\n|---|---|---|")
for name in sys.argv[1:] or ZOO:
    with tempfile.TemporaryDirectory() as out:
        command = ["mpirun", "-n", "2", sys.executable, "-m", "bspmpi.train", name, "--out", out]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=1800)
        last = json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[-1])
    accuracy = f"{last['accuracy']:.1%}" if "accuracy" in last else ""
    print(f"| `{name}` | {accuracy} | {last['seconds']:.0f} |", flush=True)
