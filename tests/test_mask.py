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


def test_the_score_is_the_literal_rule_on_tokens_of_low_rank():
    torch.manual_seed(0)
    tokens = torch.randn(1, 49, 6) @ torch.randn(6, 32)
    x = torch.nn.functional.normalize(tokens[0])
    similarity, guess = (x - x.mean(0)) @ (x - x.mean(0)).T, mask.center_prior(7)
    for rounds in range(3):
        score = similarity @ guess
        score = (score - score.min()) / (score.max() - score.min())
        torch.testing.assert_close(
            mask.foreground_score(tokens, 8, rounds)[0], score, atol=1e-3, rtol=0
        )
        guess = (score > 2 / 3).float()
