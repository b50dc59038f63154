"""Run one training script twice: under plain Python, where it fails, and under `torchferry run`, where it trains."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def main():
    print("$ python train_digits.py", flush=True)
    plain = subprocess.run([sys.executable, "train_digits.py"], cwd=HERE, stderr=subprocess.PIPE, text=True)
    if plain.returncode == 0:
        sys.exit("The script was expected to fail under plain Python. Is this shell already under torchferry?")
    *_, error = (line for line in plain.stderr.splitlines() if not line.startswith("when serializing"))  # 3.14's notes
    print(f"...\n{error}\n")

    print("$ torchferry run train_digits.py", flush=True)
    sys.exit(subprocess.call([sys.executable, "-m", "torchferry", "run", "train_digits.py"], cwd=HERE))


if __name__ == "__main__":
    main()
