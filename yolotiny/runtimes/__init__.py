"""One `Session` for each runtime, and the hardware that they run on."""
