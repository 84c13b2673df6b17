"""The parts from which the families name their layers, each written once against `Ops`."""
