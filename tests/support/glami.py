"""A synthetic shop in GLAMI-1M's layout. The name and the image each encode 70% of the labels."""

import csv
import random

from PIL import Image

CLASSES = {2811: "skirts", 15: "boots", 907: "hats", 4002: "belts"}
COLORS = {2811: (220, 30, 30), 15: (30, 200, 30), 907: (30, 30, 220), 4002: (230, 230, 40)}
CLASS_WORDS = {
    "cz": ["sukně", "boty", "klobouk", "pásek"],
    "gr": ["φούστα", "μπότες", "καπέλο", "ζώνη"],
    "hu": ["szoknya", "csizma", "kalap", "öv"],
}
HEADER = "item_id,image_id,geo,name,description,category,category_name,label_source"


def write_shop(path, row_count, seed, languages=tuple(CLASS_WORDS)):
    rng = random.Random(seed)
    (path.parent / "images").mkdir(exist_ok=True)

    def generate_word():
        return "".join(rng.choices("abcdefghijklmnop", k=rng.randint(4, 7)))

    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(HEADER.split(","))
        for row_index in range(row_count):
            class_index, language = rng.randrange(4), rng.choice(languages)
            category, image_id = list(CLASSES)[class_index], 7 * row_index + 100_000 * (seed + 1)
            color = COLORS[category] if rng.random() < 0.7 else (128, 128, 128)
            image = Image.new("RGB", (40, 48), tuple(c + rng.randint(-25, 25) for c in color))
            image.save(path.parent / "images" / f"{image_id}.jpg")
            name = f"{generate_word()} "
            name += CLASS_WORDS[language][class_index] if rng.random() < 0.7 else generate_word()
            description = " ".join(generate_word() for _ in range(4)) if rng.random() < 0.8 else ""
            item_id = 3 * row_index + 10_000 * seed
            cells = [item_id, image_id, language, name, description, category]
            writer.writerow([*cells, CLASSES[category], rng.choice(["admin", "custom-tag"])])
    return path


def read_shop(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_word_vectors(path, language):
    """Each class's word has the same one-hot vector in every language."""
    lines = [
        f"{name.title()} {' '.join('01'[i == j] for j in range(5))}"
        for i, name in enumerate(CLASS_WORDS[language])
    ]
    path.write_text("\n".join(["6 5", "</s> 1 1 1 1 1", *lines, "a 0 0 0 0 1", ""]), "utf-8")
    return path
