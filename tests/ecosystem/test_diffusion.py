"""Diffusers' denoising loops, with small configurations."""

import copy

import diffusers
import pytest
import torch

from tests.support import assert_same

STEPS = 3


def unet():
    model = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
    )
    given = {"encoder_hidden_states": torch.randn(2, 5, 16)}
    return model, diffusers.DPMSolverMultistepScheduler, torch.randn(2, 4, 8, 8), given, 1


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    given = {
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "pooled_projections": torch.randn(2, 8),
        "img_ids": torch.randint(4, (16, 3)).float(),
        "txt_ids": torch.zeros(5, 3),
    }
    return model, diffusers.FlowMatchEulerDiscreteScheduler, torch.randn(2, 16, 4), given, 1000


@pytest.mark.parametrize("make", [unet, flux])
@torch.no_grad()
def test_denoising_matches_the_cpu(make, mode):
    torch.manual_seed(0)
    model, make_scheduler, noise, given, time_scale = make()

    def denoise(device):
        own, scheduler, sample = copy.deepcopy(model).to(device), make_scheduler(), noise.to(device)
        scheduler.set_timesteps(STEPS, device=device)
        for time in scheduler.timesteps:
            conditions = {name: tensor.to(device) for name, tensor in given.items()}
            prediction = own(sample, timestep=time.expand(2) / time_scale, **conditions).sample
            sample = scheduler.step(prediction, time, sample).prev_sample
        return sample

    expected = denoise("cpu")
    assert_same(denoise("tpu"), expected, rtol=0, atol=1e-3 * expected.abs().max().item())
