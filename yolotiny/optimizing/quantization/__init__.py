"""Post-training quantization to int8: calibration, rounding the weights, and the layers that stay in float."""
