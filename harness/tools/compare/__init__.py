"""Judging one stored result against another."""
