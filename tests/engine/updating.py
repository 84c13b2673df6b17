"""Gives an engine another version of its weights."""


def add_weights(engine, key, folder):
    engine.runner.weights.start_reading(key, folder)
    if error := engine.runner.weights.finish_reading(key):
        raise error
