"""Make a model do less: choose channels, refit the layers, recover by distillation, and judge the result."""
