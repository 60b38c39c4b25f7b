import urllib.error

import pytest
import torch
from deepinv.models import DRUNet
from safetensors import safe_open
from safetensors.torch import save_file
from skimage import data

from invfold import InvfoldError
from invfold.imaging.denoisers import DATA, HUB_FILE, load_drunet

BUNDLED = DATA / "drunet_narrow.safetensors"


def small_drunet(channels=1, blocks=2):
    return DRUNet(channels, channels, nc=(4, 6, 8, 10), nb=blocks, pretrained=None).eval()


def assert_same_network(loaded, network):
    x = torch.rand(1, 1, 32, 32)
    expected = network(x, 0.1)
    assert (loaded(x, 0.1) - expected).norm() < 1e-5 * expected.norm()


def test_bundled_weights_are_small_versioned_and_never_saw_the_demo():
    assert BUNDLED.stat().st_size <= 2_000_000
    with safe_open(BUNDLED, "pt") as file:
        assert file.metadata()["version"] == "1"
        assert not {"camera", "coffee"} & set(file.metadata()["images"].split(", "))


def test_bundled_denoiser_removes_noise_from_an_unseen_photograph():
    clean = torch.from_numpy(data.camera())[None, None, 80:208, 180:308] / 255
    noise = 0.1 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    assert (load_drunet()(clean + noise, 0.1) - clean).norm() < 0.45 * noise.norm()


def test_loading_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    load_drunet()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("blocks", [1, 4])
@pytest.mark.parametrize("name, save", [("mine.pth", torch.save), ("mine.SafeTensors", save_file)])
def test_a_users_file_gives_the_network_that_was_saved(tmp_path, name, save, blocks):
    network = small_drunet(blocks=blocks)
    save(network.state_dict(), tmp_path / name)
    assert_same_network(load_drunet(tmp_path / name), network)


def test_pretrained_weights_come_from_the_hub_once(tmp_path, monkeypatch):
    network, urls = small_drunet(), []

    def download(url, destination, *args, **kwargs):
        urls.append(url)
        torch.save(network.state_dict(), destination)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    assert_same_network(load_drunet("pretrained"), network)
    # deepinv finds the same file in the cache, so the name is the one that it would ask for.
    with pytest.raises(RuntimeError, match="size mismatch"):
        DRUNet(1, 1, nc=(2, 2, 2, 2), nb=2, pretrained="download")
    assert len(urls) == 1 and f"deepinv/drunet/resolve/main/{HUB_FILE}" in urls[0]


def test_a_failed_download_is_an_error_and_not_another_network(tmp_path, monkeypatch):
    def download(*args, **kwargs):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    with pytest.raises(InvfoldError, match=r"pretrained DRUNet.*no route"):
        load_drunet("pretrained")


@pytest.mark.parametrize(
    "content, cause",
    [
        (lambda: small_drunet(), "never unpickles"),
        (lambda: small_drunet(channels=3).state_dict(), "grey DRUNet"),
        (lambda: {"weight": torch.ones(3)}, "grey DRUNet"),
        (lambda: torch.ones(3), "grey DRUNet"),
    ],
)
def test_other_contents_are_refused(tmp_path, content, cause):
    torch.save(content(), tmp_path / "other.pth")
    with pytest.raises(InvfoldError, match=cause):
        load_drunet(tmp_path / "other.pth")


def test_missing_truncated_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "weights.safetensors"
    with pytest.raises(InvfoldError, match="no file"):
        load_drunet(path)
    path.write_bytes(BUNDLED.read_bytes()[:9000])
    with pytest.raises(InvfoldError, match="damaged"):
        load_drunet(path)
    save_file(small_drunet().state_dict(), path, {"format": "invfold-drunet", "version": "2"})
    with pytest.raises(InvfoldError, match="version 2"):
        load_drunet(path)
