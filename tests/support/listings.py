"""Synthetic property listings, with a skewed price and a list of tags to predict."""

import csv

import numpy as np

TAG_WORDS = {
    "en": {"garden": "lawn", "parking": "garage", "view": "panorama"},
    "de": {"garden": "rasen", "parking": "stellplatz", "view": "ausblick"},
}
TAG_PREMIUMS = {"garden": 1.0, "parking": 0.6, "view": 1.5}  # On the log of the price.
TITLE_COLUMNS = ["title", "lang"]
TABULAR_COLUMNS = ["lawn_area", "bay_count", "floor", "condition"]


def generate_listings(row_count, seed):
    """The title and the tabular columns each give the tags. Unknown conditions are noisier."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(row_count):
        language = str(rng.choice(list(TAG_WORDS)))
        tags = [tag for tag in TAG_PREMIUMS if rng.random() < 0.35]
        filler = "".join(rng.choice(list("abcdefghijklmnop"), 6))
        condition = str(rng.choice(["inspected", "unknown"]))
        noise = rng.normal(0, 0.02 if condition == "inspected" else 0.5)
        price = 1e8 * np.exp(sum(TAG_PREMIUMS[tag] for tag in tags) + noise)
        rows.append(
            {
                "title": " ".join([filler, *(TAG_WORDS[language][tag] for tag in tags)]),
                "lang": language,
                "lawn_area": round(rng.uniform(0, 50) + 60 * ("garden" in tags), 2),
                "bay_count": int(rng.integers(3) + 3 * ("parking" in tags)),
                "floor": round(rng.uniform(0, 9) + 10 * ("view" in tags), 2),
                "condition": condition,
                "price": f"${price:,.0f}",
                "tags": "; ".join(tags),
            }
        )
    return rows


def write_listings(path, row_count, seed):
    rows = generate_listings(row_count, seed)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path
