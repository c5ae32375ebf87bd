"""Generate pictures of discs, squares and triangles, annotated as Pascal VOC annotates photos.

Writes data/images, data/annotations, and the lists data/train.txt and data/test.txt.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE = 64
COUNTS = {"train": 2000, "test": 200}
OBJECT = (
    "<object><name>{}</name><bndbox>"
    "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)


def generate(random: np.random.Generator) -> tuple[Image.Image, str]:
    """Up to three shapes of any colour on a noisy ground, and their annotation."""
    ground = random.integers(0, 70, 3) + random.integers(0, 40, (SIDE, SIDE, 3))
    picture = Image.fromarray(ground.astype(np.uint8))
    pen, taken, objects = ImageDraw.Draw(picture), np.zeros((SIDE, SIDE), bool), []
    for _ in range(3):
        size = int(random.integers(14, 34))
        left, top = random.integers(SIDE - size + 1, size=2).tolist()
        right, bottom = left + size - 1, top + size - 1
        if taken[top : bottom + 1, left : right + 1].any():
            continue
        taken[top : bottom + 1, left : right + 1] = True
        name = random.choice(["disc", "square", "triangle"])
        colour = tuple(random.integers(110, 256, 3).tolist())
        if name == "triangle":
            pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
        else:
            (pen.ellipse if name == "disc" else pen.rectangle)((left, top, right, bottom), colour)
        objects.append(OBJECT.format(name, left, top, right + 1, bottom + 1))
    size_tag = f"<size><width>{SIDE}</width><height>{SIDE}</height></size>"
    return picture, f"<annotation>{size_tag}{''.join(objects)}</annotation>\n"


def main() -> None:
    root, random = Path("data"), np.random.default_rng(0)
    for folder in ("images", "annotations"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for part, count in COUNTS.items():
        names = [f"{part}{number:04d}" for number in range(count)]
        for name in names:
            picture, annotation = generate(random)
            picture.save(root / "images" / f"{name}.png", compress_level=1)
            (root / "annotations" / f"{name}.xml").write_text(annotation)
        lines = (f"images/{name}.png annotations/{name}.xml\n" for name in names)
        (root / f"{part}.txt").write_text("".join(lines))


if __name__ == "__main__":
    main()
