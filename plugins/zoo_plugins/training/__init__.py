"""Trainers, optimizers, learning-rate schedules and loggers."""
