"""`recaffe.finetune` beside PyTorch with the same recipe, from the photos to the best weights.

python -m benchmarks.finetune PHOTOS --epochs 3 --size 128

Each runs whole in a process of its own, in turn. Both use the same split and the same records.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import Row, Table

BATCH, RATE = 16, 5e-4


def with_recaffe(flags: argparse.Namespace, folder: str) -> float:
    import recaffe

    settings = {"epochs": flags.epochs, "size": flags.size, "seed": flags.seed}
    return recaffe.finetune(flags.photos, folder, batch=BATCH, rate=RATE, **settings).accuracy


def with_pytorch(flags: argparse.Namespace, folder: str) -> float:
    """Eager, channels last, with fused Adam, and the decoded photos held in memory."""
    import numpy as np
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from benchmarks import resnet18
    from recaffe.data.threads import map_on_threads
    from recaffe.formats.model_file import ImageSettings
    from recaffe.vision.folders import class_folders
    from recaffe.vision.preparation import Preparation
    from recaffe.workflows.finetune.photos import Photo, split
    from recaffe.workflows.finetune.surgery import HEAD_RATE

    torch.manual_seed(flags.seed)
    classes, size, side = class_folders(flags.photos), flags.size, round(flags.size * 8 / 7)
    prepare = Preparation(ImageSettings(size=side), (3, side, side))

    def read(photos: list[Photo]) -> tuple[torch.Tensor, torch.Tensor]:
        images = list(map_on_threads(lambda photo: prepare(photo.path).pixels[::-1], photos))
        return torch.from_numpy(np.array(images)), torch.tensor([photo.label for photo in photos])

    (images, labels), (test_images, test_labels) = map(read, split(classes, 0.2, flags.seed))
    state = load_file(hf_hub_download(resnet18.REPOSITORY, "model.safetensors"))
    state["fc.weight"] = 0.01 * torch.randn(len(classes), 512)
    state["fc.bias"] = torch.zeros(len(classes))
    for name, value in state.items():
        value = value.contiguous(memory_format=torch.channels_last) if value.ndim == 4 else value
        state[name] = value.requires_grad_(name.endswith(("weight", "bias")))
    mean, std = (255 * torch.from_numpy(array) for array in (resnet18.MEAN, resnet18.DEVIATION))
    head = [state["fc.weight"], state["fc.bias"]]
    body = [value for name, value in state.items() if value.requires_grad and name[:3] != "fc."]
    groups = [{"params": body}, {"params": head, "lr": RATE * HEAD_RATE}]
    optimizer = torch.optim.Adam(groups, RATE, fused=True)
    an_epoch = -(-len(images) // BATCH)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, an_epoch * flags.epochs)

    def scores(pixels: torch.Tensor) -> torch.Tensor:
        x = ((pixels - mean) / std).contiguous(memory_format=torch.channels_last)
        return resnet18.in_pytorch(state, x)

    def augmented(image: torch.Tensor) -> torch.Tensor:
        top, left = torch.randint(side - size + 1, (2,)).tolist()
        crop = image[:, top : top + size, left : left + size]
        return crop.flip(2) if torch.rand(()) < 0.5 else crop

    best, centre = 0.0, slice((side - size) // 2, (side + size) // 2)
    for iteration in range(an_epoch * flags.epochs):
        rows = torch.arange(iteration * BATCH, (iteration + 1) * BATCH) % len(images)
        batch = torch.stack([augmented(image) for image in images[rows]])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores(batch), labels[rows]).backward()
        optimizer.step()
        schedule.step()
        if (iteration + 1) % an_epoch == 0:
            with torch.no_grad():
                parts = test_images[..., centre, centre].split(BATCH)
                answers = torch.cat([scores(part).argmax(1) for part in parts])
            if (accuracy := (answers == test_labels).float().mean().item()) > best:
                best = accuracy
                torch.save(state, Path(folder, "best.pt"))
    return best


ENGINES = {"recaffe": with_recaffe, "PyTorch": with_pytorch}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("photos", help="a folder of class folders")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--seeds", type=int, default=5, help="each splits the photos anew")
    parser.add_argument(
        "--engine", choices=ENGINES, help="run this one here, and print its accuracy"
    )
    flags = parser.parse_args()
    if flags.engine:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(ENGINES[flags.engine](flags, folder)))
        return
    rows: dict[str, Row] = {}
    for seed in range(flags.seed, flags.seed + flags.seeds):
        row = rows[f"Seed {seed}"] = {}
        for name in ENGINES:
            words = [*sys.argv[1:], "--engine", name, "--seed", str(seed)]
            started = time.perf_counter()
            output = subprocess.check_output([sys.executable, "-m", "benchmarks.finetune", *words])
            row[f"{name}, s"] = time.perf_counter() - started
            row[f"{name}, best accuracy, %"] = 100 * json.loads(output)
    rows["Mean"] = {key: statistics.mean(each[key] for each in rows.values()) for key in row}
    print(Table("Fine-tuning ResNet-18", list(row), rows).markdown())


if __name__ == "__main__":
    main()
