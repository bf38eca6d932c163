"""Published weights by name: where they are, and fetching them once."""

import os
from pathlib import Path
from typing import NamedTuple

from densecap3d.structures.errors import InputError

GITHUB = "https://raw.githubusercontent.com"
SCAN2CAP = f"{GITHUB}/daveredrum/Scan2Cap/b9e9610f458f224176c30595a83948ba0c57f71b/pretrained"
VOTE2CAP = f"{GITHUB}/ch3cook-fdu/Vote2Cap-DETR/90d56dc46d51c240b5e1f10861785ae45a600d2f"
VOTE2CAP_HUB = "https://huggingface.co/CH3COOK/Vote2Cap-DETR-weights/resolve/main"
ENET = f"{GITHUB}/daveredrum/Pointnet2.ScanNet/d0bd994c389b2f5523d9ef785e2327e4ea6ada8c/data"


class Download(NamedTuple):
    """A file of its authors'."""

    file: str  # its name in our cache
    url: str
    sha256: str | None  # None for a file that we have not been able to open


class Published(NamedTuple):
    """One set of published weights."""

    weights: Download
    network: str  # as the importer names it
    gives: str
    inputs: str
    source: str
    licence: str  # of the repository
    cider: float | None = None  # its authors' CIDEr@0.5 on ScanRefer's validation split
    vocabulary: Download | None = None


SCANREFER_WORDS = Download(
    "ScanRefer_vocabulary.json",
    f"{VOTE2CAP}/data/ScanRefer_vocabulary.json",
    "5772c9abc1c20a98c327162fdd8196d109bfdb13cbc25fcdb84385b218534098",
)
_CIDER = {  # with colour, then with multiview features
    "vote2cap-pp": (78.16, 74.44),
    "vote2cap-pp-mle": (67.58, 64.32),
    "vote2cap": (73.77, 70.63),
    "vote2cap-mle": (61.81, 59.32),
}
_VOTENETS = {
    "xyz": "1453d1fe80b77869706cafc1016068270b575156ab5eac03e4522915e6823556",
    "xyz-color": "7fe0a06f26db498adb82ec6ee438e388a03a46881c1a469d2207f2d3d091dbb6",
    "xyz-color-normal": "90b7943665d399477e95c36151377a56e5e1aa38d962985257e67ec77b07cda4",
    "xyz-multiview": "04ba8d339b2af1bf06cd6c9257c301110ca9750083fbc24b80ad10fe1a2b9a50",
    "xyz-multiview-normal": "dc5b5c7bc53414bfc74dcc3158b38a0e24bbb9729891d85d4dbe3b7a3da7855e",
}


def _vote2cap(model: str, multiview: bool) -> tuple[str, Published]:
    name, plus = model + "-multiview" * multiview, "-pp" in model
    network = "Vote2Cap-DETR++" if plus else "Vote2Cap-DETR"
    inputs = f"xyz, {'multiview' if multiview else 'color'}, normal"
    if model.endswith("-detector"):
        folder = f"Vote2Cap_DETR{'v2' * plus}_XYZ_{'MULTIVIEW' if multiview else 'COLOR'}_NORMAL"
        weights = Download(f"{name}.pth", f"{VOTE2CAP}/pretrained/{folder}/checkpoint_best.pth", None)
        return name, Published(weights, network, "boxes", inputs, "ch3cook-fdu/Vote2Cap-DETR", "MIT")
    tuned, channels = "scst_" * ("-mle" not in model), "MULTIVIEW" if multiview else "RGB"
    file = f"scanrefer_{tuned}vote2cap_detr{'_pp' * plus}_XYZ_{channels}_NORMAL.pth"
    weights = Download(f"{name}.pth", f"{VOTE2CAP_HUB}/vote2cap-detr{'%2B%2B' * plus}/{file}", None)
    source = "CH3COOK/Vote2Cap-DETR-weights"
    return name, Published(
        weights, network, "captions", inputs, source, "MIT", _CIDER[model][multiview], SCANREFER_WORDS
    )


def _votenet(inputs: str) -> tuple[str, Published]:
    url = f"{SCAN2CAP}/PRETRAIN_VOTENET_{inputs.upper().replace('-', '_')}/model.pth"
    weights = Download(f"votenet-{inputs}.pth", url, _VOTENETS[inputs])
    return f"votenet-{inputs}", Published(
        weights, "VoteNet", "boxes", inputs.replace("-", ", "), "daveredrum/Scan2Cap", "CC BY-NC-SA 3.0"
    )


PUBLISHED = dict(
    [
        _vote2cap(model, multiview)
        for model in (*_CIDER, "vote2cap-pp-detector", "vote2cap-detector")
        for multiview in (False, True)
    ]
    + [_votenet(inputs) for inputs in _VOTENETS]
)
PUBLISHED["enet"] = Published(
    Download(
        "enet.pth",
        f"{ENET}/scannetv2_enet.pth",
        "a0ac4055437a99575b3f1c0cac3aed24615dbe845bf8e01373fd72c0d66e741c",
    ),
    "ENet",
    "multiview features",
    "RGB frames",
    "daveredrum/Pointnet2.ScanNet",
    "MIT",
)


def published(name_or_file: Path | str) -> Published | None:
    """The weights of that name, unless there is such a file."""
    path = Path(name_or_file)
    if not (path.exists() or path.suffix or path.parent != Path() or str(path) in PUBLISHED):
        raise InputError(
            f"{path}: no such file, and no published weights of that name; see `densecap3d weights`"
        )
    return None if path.is_file() else PUBLISHED.get(str(path))


def cache_folder() -> Path:
    """Where downloads are kept."""
    import pooch

    return Path(os.environ.get("DENSECAP3D_WEIGHTS") or pooch.os_cache("densecap3d")).expanduser()


def fetch(download: Download) -> Path:
    """The file in the cache. It gets there whole and with the right hash, or not at all."""
    import pooch

    path = cache_folder() / download.file
    try:
        get = pooch.HTTPDownloader(progressbar=True, timeout=30)
        pooch.get_logger().setLevel("WARNING")
        return Path(pooch.retrieve(download.url, download.sha256, path.name, path.parent, downloader=get))
    except (OSError, ValueError) as error:  # the second, for another hash
        cause = "it is not the file that we know" if "SHA256" in str(error) else type(error).__name__
        raise InputError(
            f"cannot fetch {download.url} ({cause}). Download it on a machine that can, and save it as {path}"
        ) from None
