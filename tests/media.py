"""A picture and a sound, made up for the tests."""

import math
import wave

import torch
from PIL import Image, ImageDraw

RATE = 16000


def picture():
    """A ball on a lawn."""
    image = Image.new("RGB", (320, 240), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 160, 320, 240), "forestgreen")
    draw.ellipse((110, 70, 220, 180), "orange", "black", 3)
    draw.line((110, 125, 220, 125), "black", 3)
    draw.line((165, 70, 165, 180), "black", 3)
    return image


def sound():
    """Two seconds of a rising tone."""
    time = torch.arange(2 * RATE) / RATE
    return 0.3 * torch.sin(2 * math.pi * (220 + 110 * time) * time)


def save_sound(path):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((sound() * 2**15).short().numpy().tobytes())
