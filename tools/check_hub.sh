#!/usr/bin/env bash
# Checks downloading against the Hugging Face hub itself: tools/check_hub.sh BINARY PYTHON
# PYTHON needs huggingface_hub, NumPy and Pillow. It downloads about 2 GB into temporary caches.
set -euo pipefail
if [ $# -ne 2 ]; then
    echo "usage: $0 BINARY PYTHON" >&2
    exit 2
fi
rushlight=$1
python=$2
root=$(dirname "$0")/..
photo=$root/tests/data/demo/input.png
repository=stabilityai/sd-vae-ft-mse
weights=diffusion_pytorch_model.safetensors

work=$(mktemp -d)
clean_up() {
    for pid in $(jobs -pr); do
        kill "$pid"
    done
    rm -rf "$work"
}
trap clean_up EXIT
unset HF_HUB_OFFLINE

# Without noise, img2img only encodes and decodes the photo.
round_trip=("$rushlight" img2img -p wall -i "$photo" -s 1 --backend cpu
    --sigmas "0.0001,0" --sampling-method euler --cfg-scale 1)

fail() {
    echo "error: $*" >&2
    exit 1
}

# Prints the title, and deletes the previous check's cache.
begin() {
    echo "== $1"
    export HF_HUB_CACHE=$work/cache
    rm -rf "$HF_HUB_CACHE"
    blobs=$HF_HUB_CACHE/models--${repository/\//--}/blobs
}

# Fails unless an image equals the one from the first download.
expect_same_image() {
    "$python" "$root/tools/fixtures/compare.py" "$work/first.png" "$1" 100
}

# Fails unless the VAE NAME gives the same image.
expect_works() {
    "${round_trip[@]}" --vae "$1" -o "$work/again.png"
    expect_same_image "$work/again.png"
    rm "$work/again.png"
}

# Fails unless the VAE NAME gives an error that contains TEXT.
expect_error() {
    if "${round_trip[@]}" --vae "$1" -o "$work/never.png" 2>"$work/error.txt"; then
        fail "$1 was loaded"
    fi
    cat "$work/error.txt"
    grep -qF "$2" "$work/error.txt" || fail "the error does not say '$2'"
}

# Fails unless huggingface_hub, offline, finds just the config and the weights of REPOSITORY in the
# cache, and hashlib agrees with the names of their blobs.
expect_python_reads() {
    HF_HUB_OFFLINE=1 "$python" - "$1" "$weights" <<'PYTHON'
import hashlib
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, scan_cache_dir

repository, weights_name = sys.argv[1:]
weights = Path(hf_hub_download(repository, weights_name))
config = Path(hf_hub_download(repository, "config.json"))
assert set(weights.parent.iterdir()) == {weights, config}

git_object = b"blob %d\0" % config.stat().st_size + config.read_bytes()
hashes = {weights: hashlib.sha256(weights.read_bytes()), config: hashlib.sha1(git_object)}
for file, expected in hashes.items():
    etag = file.resolve().name
    if len(etag) == len(expected.hexdigest()):
        assert etag == expected.hexdigest(), f"{file} does not have the hash {etag}"
    else:
        print(f"skipped: the server's ETag for {file.name} is not a hash")

cache = scan_cache_dir()
assert not cache.warnings, cache.warnings
(cached,) = cache.repos
assert set(cached.refs) == {"main"}, cached.refs
PYTHON
}

# Each blob's inode and modification time, which change if it is downloaded again.
blob_identities() {
    stat -c '%n %i %y' "$blobs"/*
}

begin "An empty cache, which Python then reads offline"
"${round_trip[@]}" --vae $repository -o "$work/first.png"
# Unrelated images agree to less than 20 dB.
"$python" "$root/tools/fixtures/compare.py" "$photo" "$work/first.png" 25
expect_python_reads $repository
HF_HUB_OFFLINE=1 expect_works $repository

echo "== A missing file and a missing revision"
expect_error $repository/absent.safetensors "has no file absent.safetensors"
expect_error $repository@absent-revision/config.json "absent-revision"
grep -qE "no branch, tag or commit|does not exist" "$work/error.txt" || fail "wrong cause"

begin "A repository with several weight files"
"${round_trip[@]}" --vae stabilityai/sdxl-vae -o "$work/sdxl.png"
"$python" "$root/tools/fixtures/compare.py" "$photo" "$work/sdxl.png" 25
expect_python_reads stabilityai/sdxl-vae

begin "A cache that Python filled, offline and then online"
"$python" - $repository $weights <<'PYTHON'
import sys

from huggingface_hub import hf_hub_download

for name in ["config.json", sys.argv[2]]:
    hf_hub_download(sys.argv[1], name)
PYTHON
blobs_before=$(blob_identities)
commit_before=$(cat "$blobs/../refs/main")
HF_HUB_OFFLINE=1 expect_works $repository
expect_works $repository
if [ "$(cat "$blobs/../refs/main")" = "$commit_before" ]; then
    [ "$(blob_identities)" = "$blobs_before" ] || fail "a file was downloaded again"
else
    echo "skipped: the server now lists another commit for main, so its files may differ"
fi

begin "A download that is cut short, and resumed by another process"
# The limit on file sizes kills the process 64 MiB into the weights, however fast the network is.
if (ulimit -c 0 -f 65536 && exec "${round_trip[@]}" --vae $repository -o "$work/never.png"); then
    fail "the download was not cut short"
fi
partial=$(echo "$blobs"/*.incomplete)
[ -s "$partial" ] || fail "there is no partial file"
[ ! -e "${partial%.incomplete}" ] || fail "a truncated file is in the cache"
partial_bytes=$(stat -c %s "$partial")
"${round_trip[@]}" --vae $repository -o "$work/resumed.png" --verbose 2>"$work/log.txt"
# A mirror may change a file's ETag, and with it the name of its blob.
if [ -e "${partial%.incomplete}" ]; then
    grep -F "resuming at byte $partial_bytes" "$work/log.txt" || fail "the download did not resume"
else
    echo "skipped: the server changed the ETag, so the download had to restart"
fi
expect_same_image "$work/resumed.png"
expect_python_reads $repository

begin "Two processes at once"
"${round_trip[@]}" --vae $repository -o "$work/a.png" --verbose 2>"$work/a.txt" &
first_pid=$!
"${round_trip[@]}" --vae $repository -o "$work/b.png" --verbose 2>"$work/b.txt" ||
    fail "$(cat "$work/b.txt")"
wait $first_pid || fail "$(cat "$work/a.txt")"
downloads=$(cat "$work/a.txt" "$work/b.txt" | grep -cF "downloading $repository/$weights")
# That is one, unless a mirror gave each process another ETag.
weight_blobs=$(find "$blobs" -type f -size +1M | wc -l)
[ "$downloads" -eq "$weight_blobs" ] || fail "the weights were downloaded $downloads times"
expect_same_image "$work/a.png"
expect_same_image "$work/b.png"
expect_python_reads $repository

begin "A pinned commit"
# Prints nothing if the server, as a mirror may, serves branches only.
commit=$(
    "$python" - $repository <<'PYTHON'
import sys

from huggingface_hub import model_info
from huggingface_hub.errors import HfHubHTTPError

commit = model_info(sys.argv[1]).sha
try:
    print(model_info(sys.argv[1], revision=commit).sha)
except HfHubHTTPError as error:
    if error.response.status_code != 404:
        raise
PYTHON
)
if [ -n "$commit" ]; then
    expect_works "$repository@$commit"
    [ -f "$blobs/../snapshots/$commit/$weights" ] || fail "the commit has no snapshot"
    HF_HUB_OFFLINE=1 expect_works "$repository@$commit"
else
    echo "skipped: the server does not serve commits"
fi
echo "all hub checks passed"
