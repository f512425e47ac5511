"""Traces: the format, and making, reading and showing one."""
