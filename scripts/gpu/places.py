"""Where the GPU check's files are."""

from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PACK = ROOT / "gpu_pack"
MIB = 2**20
MAX_RESULT_BYTES = 16 * MIB  # of each file in the folder of results
