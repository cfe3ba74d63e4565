"""Run the CUDA tests and the speed benchmark on a GPU, in parts that are each stopped after nine minutes."""

import argparse
import subprocess
import sys

SPEED = ["-m", "benchmarks.speed", "--device", "cuda"]
PARTS = {
    "tests": ["-m", "pytest", "tests/trainer/test_cuda.py"],
    "constraints": [*SPEED, "clip|projection|constraints|settling"],
    "penalties": [*SPEED, "penalty|jacobian|monitor|hugging"],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="by default, all")
    failed = []
    for part in parser.parse_args().part or PARTS:
        try:
            subprocess.run([sys.executable, *PARTS[part]], check=True, timeout=540)
        except subprocess.SubprocessError as error:
            failed.append(f"{part}: {error}")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
