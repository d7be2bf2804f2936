"""Check a model file that any converter made: is it the bundle's model?"""
