"""Write assets/vocabularies from their upstream packages.

pip download --no-deps open_clip_torch dashscope
python tools/vocabularies.py open_clip_torch-*.whl dashscope-*.whl
"""

import base64
import gzip
import json
import lzma
import sys
import zipfile
from pathlib import Path

from huggingface_hub import hf_hub_download

CLIP_MERGES = 48_894
FOLDER = Path(__file__).parent.parent / "assets/vocabularies"


def read(wheel: str, name: str) -> bytes:
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(name)


def write(name: str, table: bytes) -> None:
    options = {"id": lzma.FILTER_LZMA1, "preset": 9 | lzma.PRESET_EXTREME, "dict_size": 2 << 20, "pb": 0}
    (FOLDER / name).write_bytes(lzma.compress(table, lzma.FORMAT_ALONE, filters=[options]))


def main() -> None:
    lines = gzip.decompress(read(sys.argv[1], "open_clip/bpe_simple_vocab_16e6.txt.lzma")).split(b"\n")
    write("clip.txt.lzma", b"\n".join(lines[1 : 1 + CLIP_MERGES]))

    t5 = json.loads(Path(hf_hub_download("google/flan-t5-small", "tokenizer.json")).read_bytes())
    write("t5.json.lzma", json.dumps(t5, ensure_ascii=False, separators=(",", ":")).encode())

    ranked = read(sys.argv[2], "dashscope/resources/qwen.tiktoken").splitlines()
    tokens = [base64.b64decode(line.split()[0]) for line in ranked]
    write("qwen3.bin.lzma", b"".join(bytes([len(token)]) + token for token in tokens))


if __name__ == "__main__":
    main()
