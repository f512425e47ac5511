"""The scheduler and its values. No clock, thread, file or model; standard library only."""
