from unittest.mock import Mock

from experiments import decoding


def test_reduced_decoding_moves_probabilities_a_little(checkpoint, monkeypatch, capsys):
    monkeypatch.setattr(decoding, "median_low", spy := Mock(wraps=decoding.median_low))
    decoding.main([str(checkpoint), "--count", "1"])
    (shift,) = spy.call_args.args[0]  # It can be too small to show in four decimals.
    assert 0 < shift < 0.01 and f"at most {shift:.4f}" in capsys.readouterr().out
