from experiments import decoding


def test_reduced_decoding_moves_probabilities_a_little(checkpoint):
    assert 0 < decoding._shifts(checkpoint, count=1).item() < 0.01
