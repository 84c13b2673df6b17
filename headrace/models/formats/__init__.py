"""Weight formats. Each reads a checkpoint's tensors into a `Quantized`."""
