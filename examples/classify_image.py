"""Prints the likeliest labels of each image, from a Hugging Face model on device "tpu"."""

import argparse

from transformers import pipeline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", nargs="+", help="image files")
parser.add_argument("--model", default="microsoft/resnet-50", help="a classifier's name or folder")
arguments = parser.parse_args()

classify = pipeline("image-classification", arguments.model, device="tpu")
for path, guesses in zip(arguments.images, classify(arguments.images, top_k=3), strict=True):
    print(f"{path}:", ", ".join(f"{guess['label']} {guess['score']:.0%}" for guess in guesses))
