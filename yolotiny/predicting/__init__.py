"""From images to detections: the Predictor, its sources and its results."""
