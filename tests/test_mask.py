import torch

from experiments import mask


def test_the_mask_finds_an_off_centre_object_despite_an_artifact():
    torch.manual_seed(0)
    truth = torch.zeros(14, 14, dtype=torch.bool)
    truth[2:9, 5:12] = True
    tokens = torch.randn(2, 32)[truth.flatten().long()] + 0.3 * torch.randn(196, 32) + 3
    tokens[0] = 1000 * torch.randn(32)
    for sign in (1, -1):
        assert mask.to_mask(mask.foreground_score(sign * tokens[None])[0], 14, 14).equal(truth)


def test_a_blank_image_has_no_foreground():
    assert mask.foreground_score(torch.zeros(1, 16, 8)).equal(torch.zeros(1, 16))
