"""Images: each kind of model has a file behind `interface.py`. Only `encoder.py` needs torch."""
