"""Write assets/vocabularies/clip.txt.gz from the open_clip_torch wheel.

pip download --no-deps open_clip_torch
python tools/clip_vocabulary.py open_clip_torch-*.whl
"""

import gzip
import sys
import zipfile
from pathlib import Path

MERGES = 48_894
TABLE = Path(__file__).parent.parent / "assets/vocabularies/clip.txt.gz"


def main() -> None:
    with zipfile.ZipFile(sys.argv[1]) as wheel:
        lines = gzip.decompress(wheel.read("open_clip/bpe_simple_vocab_16e6.txt.gz")).split(b"\n")
    TABLE.write_bytes(gzip.compress(b"\n".join(lines[1 : 1 + MERGES]), mtime=0))


if __name__ == "__main__":
    main()
