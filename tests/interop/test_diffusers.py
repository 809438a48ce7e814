"""diffusers loads the folders that reslice writes."""

import diffusers
import pytest
import torch


def unet(seed):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (4,)}
    return diffusers.UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)


def assert_loads_as(folder, model):
    loaded = diffusers.UNet2DModel.from_pretrained(folder).state_dict()
    torch.testing.assert_close(loaded, model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("flags", [[], ["--max-shard-size", "4KB"]])
def test_diffusers_loads_a_state_dict_with_its_config(cli, tmp_path, flags):
    unet(0).save_pretrained(tmp_path / "base")
    torch.save({"model": unet(1).state_dict()}, tmp_path / "run.pt")
    done = cli("convert", tmp_path / "run.pt", tmp_path / "out", "--assets", tmp_path / "base", *flags)
    assert "warning" not in done.stderr
    assert_loads_as(tmp_path / "out", unet(1))


def test_diffusers_loads_the_model_and_the_average_of_a_run(cli, tmp_path):
    unet(0).save_pretrained(tmp_path / "run/checkpoint-5/unet")
    unet(1).save_pretrained(tmp_path / "run/checkpoint-5/unet_ema")
    cli("convert", tmp_path / "run", tmp_path / "out", "--max-shard-size", "4KB")
    assert_loads_as(tmp_path / "out", unet(0))
    cli("convert", tmp_path / "run", tmp_path / "out", "--ema", "--force")
    assert_loads_as(tmp_path / "out", unet(1))
