"""The demo's synthetic table. Its label needs all three modalities."""

import csv
import random
from pathlib import Path

from PIL import Image, ImageDraw

_URGENT_NOTES = ["Please hurry", "Needed by tomorrow", "This is urgent", "Deliver it today"]
_NON_URGENT_NOTES = ["No rush", "Next week is fine", "Take your time", "Any day will do"]
_DISTRACTOR_PHRASES = [
    "ring twice",
    "leave it at the door",
    "it is a gift",
    "mind the dog",
    "use the side gate",
]


def write_parcels(path: Path, row_count: int, seed: int, holdout_count: int = 0) -> Path:
    """`route` is fragile with a round sticker, else freight if heavy, else set by the note.

    With `holdout_count`, a `part` column assigns that many rows each to validation and test.
    """
    rng = random.Random(seed)
    (path.parent / "photos").mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        header = ["parcel_id", "photo", "note", "weight_kg", "depot", "posted", "route"]
        writer.writerow(header + ["part"] * bool(holdout_count))
        for row_index in range(row_count):
            is_fragile = rng.random() < 1 / 4
            is_heavy = rng.random() < 1 / 3
            is_urgent = rng.random() < 1 / 2
            parcel_id = f"{seed}{row_index:04}"
            _draw_photo(rng, is_fragile).save(path.parent / "photos" / f"{parcel_id}.jpg")
            urgency = rng.choice(_URGENT_NOTES if is_urgent else _NON_URGENT_NOTES)
            note = f"{urgency}, {rng.choice(_DISTRACTOR_PHRASES)}."
            weight = round(rng.uniform(30, 80) if is_heavy else rng.uniform(0.2, 15), 1)
            depot = rng.choice(["north", "south", "harbour"])
            posted = f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
            note_route = "express" if is_urgent else "standard"
            route = "fragile" if is_fragile else "freight" if is_heavy else note_route
            split = (
                "val"
                if row_index < holdout_count
                else "test"
                if row_index < 2 * holdout_count
                else "train"
            )
            cells = [parcel_id, f"photos/{parcel_id}.jpg", note, weight, depot, posted, route]
            writer.writerow(cells + [split] * bool(holdout_count))
    return path


def _draw_photo(rng: random.Random, has_sticker: bool) -> Image.Image:
    photo = Image.new("RGB", (160, 120), tuple(rng.randint(190, 240) for _ in range(3)))
    draw = ImageDraw.Draw(photo)
    left, top = rng.randint(5, 50), rng.randint(5, 30)
    draw.rectangle((left, top, left + 100, top + 80), (rng.randint(150, 190), 125, 80))
    if has_sticker:
        x, y = left + rng.randint(5, 55), top + rng.randint(5, 35)
        draw.ellipse((x, y, x + 40, y + 40), "red")
    return photo
