"""Draws docs/threats.png: python -m benchmarks.draw_threats <photo> <AlexNet's weights>"""

import sys

from PIL import Image, ImageDraw, ImageFont, ImageOps
from torchvision.transforms.functional import to_pil_image, to_tensor

import fastrobust as fr
from tests.check_data import load_check_data

SIDE, GAP, CAPTION, GAIN, ACROSS = 192, 12, 46, 4, 5
CLASSES = "aeroplane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "lorry"


def attacks(alexnet):
    threats = {
        "Linf 8/255": fr.Linf(8 / 255),
        "StAdv 0.05": fr.StAdv(0.05),
        "ReColor 0.06": fr.ReColor(0.06),
        "Elastic 0.25": fr.Elastic(0.25),
        "JPEG linf 0.125": fr.JPEG(0.125),
        "JPEG l1 64": fr.JPEG(64, norm="l1"),
        "Wasserstein 0.007": fr.Wasserstein(0.007),
        "LPIPS 0.5, AlexNet": fr.LPIPS(0.5, features=alexnet),
        "LPIPS 0.5, own features": fr.LPIPS(0.5, features="self"),
    }
    return {name: fr.PGD(threat, steps=100) for name, threat in threats.items()}


def draw(panels, x):
    """Each image above its difference from `x`."""
    cell = SIDE + GAP, CAPTION + 2 * SIDE + GAP
    page = Image.new("RGB", (ACROSS * cell[0] + GAP, len(panels) // ACROSS * cell[1]), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(16)
    for number, (caption, z) in enumerate(panels.items()):
        left, top = GAP + number % ACROSS * cell[0], number // ACROSS * cell[1]
        pen.text((left, top + 4), caption, "black", font)
        for row, image in enumerate([z, (0.5 + GAIN * (z - x)).clamp(0, 1)][: 1 + bool(number)]):
            tile = to_pil_image(image[0]).resize((SIDE, SIDE), Image.Resampling.NEAREST)
            page.paste(tile, (left, top + CAPTION + row * (SIDE + 2)))
    return page


if __name__ == "__main__":
    x = to_tensor(ImageOps.fit(Image.open(sys.argv[1]).convert("RGB"), (32, 32)))[None]
    model, alexnet = (
        load_check_data()[1].load("resnet32-linf"),
        fr.models.load("alexnet", sys.argv[2]),
    )
    y = model(x).argmax(1)
    images = {"Clean": x} | {name: a(model, x, y, seed=0) for name, a in attacks(alexnet).items()}
    panels = {f"{name}\nseen as: {CLASSES[model(z).argmax()]}": z for name, z in images.items()}
    draw(panels, x).save("docs/threats.png", optimize=True)
