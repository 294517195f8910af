import numpy as np
import pytest

from noisy_sed.audio import decoding
from noisy_sed.audio.windows import load_window_audio, split_into_windows
from noisy_sed.clips import Clip


@pytest.mark.parametrize(("window_s", "hop_s"), [(0.7, 0.3), (0.2, 1.9), (2.5, 2.5), (9, 9)])
def test_single_pass_equals_decoding_each_window(tmp_path, write_tone, monkeypatch, window_s, hop_s):
    monkeypatch.setattr(decoding, "_MAX_BLOCK_S", 1)
    windows = split_into_windows(Clip("", write_tone(tmp_path / "a.flac", seconds=5.05), start_s=0.4), window_s, hop_s)
    assert (windows[0].start_s, windows[-1].end_s) == (0.4, 5.05)
    for pair in zip(load_window_audio(windows), windows, strict=True):
        actual, expected = (np.concatenate([*decoding.decode_clip(clip, 8000).blocks]) for clip in pair)
        np.testing.assert_array_equal(actual, expected)
