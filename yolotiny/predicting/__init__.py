"""From pictures to detections: the Predictor, its sources and its results."""
