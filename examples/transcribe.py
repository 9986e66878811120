"""Turns speech into text, with Whisper on device "tpu"."""

import argparse
import wave

import torch
from transformers import pipeline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recording", help="a WAV file of 16-bit samples")
parser.add_argument("--model", default="openai/whisper-tiny", help="a Whisper model's name or folder")
parser.add_argument("--max-new-tokens", type=int, default=256, help="for each 30 seconds")
arguments = parser.parse_args()

with wave.open(arguments.recording) as file:
    if file.getsampwidth() != 2 or not file.getnframes():
        parser.error("the recording must hold 16-bit samples")
    samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16)
    sound, rate = samples.view(-1, file.getnchannels()).float().mean(1) / 2**15, file.getframerate()

torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
transcribe = pipeline("automatic-speech-recognition", arguments.model, device="tpu")
wanted = len(sound) * transcribe.feature_extractor.sampling_rate // rate
resampled = torch.nn.functional.interpolate(sound[None, None, None], (1, wanted), mode="bilinear", antialias=True)
options = {"max_new_tokens": arguments.max_new_tokens, "num_beams": 1}
print(transcribe(resampled.flatten().numpy(), return_timestamps=True, generate_kwargs=options)["text"])
