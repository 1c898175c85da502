"""Names what is in pictures, with a pretrained ViT: `python examples/classify.py photo.jpg`."""

import sys

import PIL.Image
from sklearn.datasets import load_sample_image
from transformers import pipeline

import torch_tpu  # noqa: F401


def main() -> None:
    classify = pipeline("image-classification", "google/vit-base-patch16-224", device="tpu")
    for name in sys.argv[1:] or ["china.jpg", "flower.jpg"]:
        picture = name if sys.argv[1:] else PIL.Image.fromarray(load_sample_image(name))
        best = classify(picture)[0]
        print(f"{name}: {best['label']} ({best['score']:.0%})")


if __name__ == "__main__":
    main()
