"""Simulators of recordings, for the demo and the tests. CT phantoms are in `volume.phantoms`."""
