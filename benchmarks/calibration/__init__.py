"""Fits the model of the chip to half of the published timings, and tries it on the rest."""
