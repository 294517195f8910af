"""Audio files: decoding, resampling and splitting into windows."""
