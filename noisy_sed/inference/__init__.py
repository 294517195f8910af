"""Trained models: prediction, the rejection of unknown sounds, and export."""
