"""The accuracy of `configs/robust.py` on noisy ESC-10."""
