"""Running one policy on one trace: on the real model, or in the simulator."""
