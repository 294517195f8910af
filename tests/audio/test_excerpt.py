import numpy as np

from noisy_sed.audio.excerpt import ExcerptCollector

RATE_HZ, SEGMENT_SAMPLES = 8000, 10240


def collect_excerpt(samples, segment_count, block_count):
    collector = ExcerptCollector(RATE_HZ, segment_count)
    blocks = list(collector.observe_blocks(np.array_split(samples, block_count)))
    np.testing.assert_array_equal(np.concatenate(blocks), samples)
    return collector.concatenate_segments()


def test_short_clip_is_returned_complete():
    samples = np.random.default_rng(0).normal(size=25000).astype(np.float32)
    np.testing.assert_allclose(collect_excerpt(samples, 4, 1), samples - samples.mean(), atol=1e-6)


def test_brief_event_is_preferred_to_louder_rumble():
    time_s = np.arange(20 * SEGMENT_SAMPLES) / RATE_HZ
    samples = np.float32(np.sin(2 * np.pi * 20 * time_s) * (time_s < 5))
    event = np.float32(0.2 * np.sin(2 * np.pi * 2000 * time_s[:800]))
    samples[15 * SEGMENT_SAMPLES + 3000 :][:800] += event
    np.testing.assert_allclose(collect_excerpt(samples, 1, 4), np.pad(event, (3000, 6440)), atol=1e-4)


def test_cut_between_distant_segments_is_faded():
    samples = np.repeat(np.float32([1, 0, -1]), SEGMENT_SAMPLES)
    samples[[5000, 25000]] = 5, -5
    excerpt = collect_excerpt(samples, 2, 3)
    assert abs(np.diff(excerpt[SEGMENT_SAMPLES - 500 : SEGMENT_SAMPLES + 500])).max() < 0.02
