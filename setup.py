"""Packaging. The metadata and the tools' settings are in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # configs/ ships as noisy_sed.configs, so that --config=configs/NAME.py works from any directory.
    packages=sorted({*find_packages(include=["noisy_sed*"]), "noisy_sed.configs"}),
    package_dir={"noisy_sed": "noisy_sed", "noisy_sed.configs": "configs"},
    package_data={"": ["py.typed", "*.pyi", "*.json"], "noisy_sed.analysis.templates": ["*.html"]},
)
