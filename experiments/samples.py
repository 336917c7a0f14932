"""Generate the figures of `docs/concepts/generation.md`: `python experiments/samples.py DRAWING_RUN DENSITY_RUN`.

The support characters are rendered here from jittered strokes, so that no figure contains third-party data.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.interpolate import make_interp_spline

import tasksuite as ts

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs/images"
# Each stroke is a spline through its control points, in an image of 105 x 105 pixels.
CHARACTERS = {
    "pi": [[(22, 32), (84, 30)], [(40, 32), (38, 60), (32, 82)], [(66, 31), (66, 65), (74, 82)]],
    "psi": [[(26, 26), (32, 52), (52, 62), (72, 52), (78, 26)], [(52, 18), (52, 88)]],
    "zed": [[(28, 26), (76, 26)], [(76, 26), (28, 80)], [(28, 80), (80, 80)]],
    "three": [[(32, 26), (55, 18), (68, 34), (46, 51)], [(46, 51), (72, 66), (58, 86), (30, 79)]],
    "cup": [[(26, 24), (27, 60), (52, 82), (77, 60), (78, 24)], [(40, 48), (64, 48)]],
    "aitch": [[(30, 22), (30, 84)], [(74, 22), (74, 84)], [(30, 52), (74, 52)]],
}


def render_character(strokes: list[list[tuple[int, int]]], generator: np.random.Generator) -> Image.Image:
    """Render `strokes` with jittered control points, under a random affine transformation."""
    image = Image.new("L", (105, 105), "white")
    linear_map = generator.normal(np.eye(2), 0.06)
    centre = generator.normal(52, 2, 2)
    for stroke in strokes:
        points = (generator.normal(stroke, 1.2) - 52) @ linear_map + centre
        spline = make_interp_spline(np.linspace(0, 1, len(points)), points, k=min(2, len(points) - 1))
        ImageDraw.Draw(image).line(spline(np.linspace(0, 1, 40)).flatten().tolist(), "black", 4, "curve")
    return image


def main(drawing_run: str, density_run: str) -> None:
    generator = np.random.default_rng(0)
    support = {name: [render_character(strokes, generator) for _ in range(4)] for name, strokes in CHARACTERS.items()}
    ts.generate(drawing_run, support, OUTPUT_DIRECTORY / "samples.png", count=8, tries=16)
    ts.show(density_run, OUTPUT_DIRECTORY / "density.png", shots=20)


if __name__ == "__main__":
    main(*sys.argv[1:])
