"""Folders of made-up people, for brief runs."""

import numpy as np
from PIL import Image

BRIEF = {"epochs": 1, "iters": 2, "tensorboard": False, "workers": 1}


def picture(file, person, shot=0):
    """Pictures of one person are alike, and unlike any other's."""
    look = np.random.default_rng(person).integers(30, 226, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
    noise = np.random.default_rng([person, shot]).integers(-9, 10, look.shape)
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((look + noise).astype(np.uint8)).save(file)
    return file


def people(folder, count=4, shots=10):
    for person in range(count):
        for shot in range(shots):
            picture(folder / f"person{person}" / f"{shot}.png", person, shot)
    return folder


def scored_people(folder):
    for person in range(4):
        for shot, split in enumerate(["train"] * 9 + ["query", "gallery"]):
            picture(folder / split / f"person{person}" / f"{shot}.png", person, shot)
    return folder


def numbered_folders(root, names):
    for person, name in enumerate(names):
        for shot in range(8):
            picture(root / name / f"{shot}.png", person, shot)
    return root
