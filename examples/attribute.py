"""Saves a heat map of the pixels behind an image's label, by Captum's integrated gradients on device "tpu"."""

import argparse

import torch
from captum.attr import IntegratedGradients
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", help="an image file")
parser.add_argument("--output", default="heat_map.png")
parser.add_argument("--model", default="microsoft/resnet-50", help="a classifier's name or folder")
parser.add_argument("--steps", type=int, default=32, help="along the path from a grey image")
arguments = parser.parse_args()

torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
model = AutoModelForImageClassification.from_pretrained(arguments.model).to("tpu")
process = AutoImageProcessor.from_pretrained(arguments.model)
pixels = process(Image.open(arguments.image).convert("RGB"), return_tensors="pt").pixel_values.to("tpu")
label = model(pixels).logits.argmax().item()

method = IntegratedGradients(lambda batch: model(batch).logits)
heat = method.attribute(pixels, target=label, n_steps=arguments.steps, internal_batch_size=8)[0].abs().sum(0)
levels = (255 * heat / heat.quantile(0.99)).clamp(max=255).byte().cpu()
ImageOps.colorize(Image.fromarray(levels.numpy()), black="black", mid="red", white="yellow").save(arguments.output)
print(f"{model.config.id2label[label]}: saved {arguments.output}")
