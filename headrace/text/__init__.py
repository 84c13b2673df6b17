"""From text to token ids and back. Needs no torch."""
