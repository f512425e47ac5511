"""Predicting with a cost model: `calibrate` and `simulate`."""
