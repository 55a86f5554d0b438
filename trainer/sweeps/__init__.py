"""Trains a grid of runs in one job, one after another."""
