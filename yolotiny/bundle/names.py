"""The names of a bundle's files. No other package spells them."""

MANIFEST = "manifest.json"
REFERENCE = "reference.npz"
PADDLE_GRAPH = "model.pdmodel"
PIR_GRAPH = "model.json"
PADDLE_PARAMETERS = "model.pdiparams"
ONNX_MODEL = "model.onnx"
INT8_MODEL = "model.int8.onnx"
END_TO_END_ONNX = "end_to_end.onnx"
END_TO_END_PADDLE = "end_to_end.pdmodel"
END_TO_END_PARAMETERS = "end_to_end.pdiparams"

PADDLE_GRAPHS = (PADDLE_GRAPH, PIR_GRAPH)
END_TO_END_FILES = (END_TO_END_ONNX, END_TO_END_PADDLE, END_TO_END_PARAMETERS)
ALL_FILES = (*PADDLE_GRAPHS, PADDLE_PARAMETERS, ONNX_MODEL, INT8_MODEL, *END_TO_END_FILES, REFERENCE)

# A training run's record, which names the file that holds its weights.
RUN_RECORD = "run.json"
# In a graph that ends in boxes, the constant with a confidence threshold for each class.
CLASS_SCORES_CONSTANT = "class_thresholds"
# What an export folder has in place of a manifest, and how that names its format.
EXPORT_RECORD = "export.json"
EXPORT_FORMAT = "yolotiny-export"
RUN_SCRIPT = "run.py"
SAMPLE = "sample.npy"
EXPECTED = "expected.npz"
EVERY_EXPORT_HAS = (RUN_SCRIPT, SAMPLE, EXPECTED)
