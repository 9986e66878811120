"""Trains a small classifier on device "tpu", converts it with LiteRT's PyTorch converter, and runs the result.

The classifier tells whether a noisy picture's stripes are horizontal, vertical, or along one of the diagonals.
"""

import argparse
from pathlib import Path

import litert_torch
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from torch import nn

SIDE, BATCH_SIZE = 16, 64
DIRECTIONS = torch.tensor([[1, 0], [0, 1], [1, 1], [1, -1]])


def random_batch() -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(len(DIRECTIONS), (BATCH_SIZE,))
    pixels = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE))
    stripes = (DIRECTIONS[labels] @ pixels.T + torch.rand(BATCH_SIZE, 1) * 2 * torch.pi).sin()
    return (stripes + torch.randn_like(stripes)).view(BATCH_SIZE, 1, SIDE, SIDE), labels


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--output", type=Path, default=Path("stripes.tflite"))
parser.add_argument("--steps", type=int, default=60)
arguments = parser.parse_args()

torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
    *(nn.Flatten(), nn.Linear(16, len(DIRECTIONS))),
).to("tpu")
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(arguments.steps):
    pictures, labels = random_batch()
    F.cross_entropy(model(pictures.to("tpu")), labels.to("tpu")).backward()
    optimizer.step()
    optimizer.zero_grad()

pictures, labels = random_batch()
# By default a TPU rounds the operands of a float32 product to bfloat16, which LiteRT does not.
with torch.no_grad(), torch.tpu.precision(torch.tpu.Precision.HIGHEST):
    on_device = model.eval()(pictures.to("tpu")).cpu()

litert_torch.convert(model.cpu(), (pictures,)).export(str(arguments.output))
run = Interpreter(str(arguments.output)).get_signature_runner()
deployed = torch.from_numpy(run(args_0=pictures.numpy())["output_0"])
print(f"Saved {arguments.output}. Its accuracy in LiteRT: {(deployed.argmax(1) == labels).float().mean():.0%}")
print(f"Largest difference from the device's logits: {(deployed - on_device).abs().max():.1e}")
