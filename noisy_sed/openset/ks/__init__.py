"""The Kolmogorov-Smirnov test, and the outlier score KSE that is built on it."""
