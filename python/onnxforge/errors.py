"""A file that cannot be read or written raises `OSError`. All else raises one of these."""


class Error(Exception):
    """The base of onnxforge's exceptions."""


class ModelError(Error):
    """The model is not ONNX, is invalid or unsupported, or has changed since it was loaded."""


class UsageError(Error, ValueError):
    """An option is wrong, or the output would overwrite an input."""


class RunError(Error):
    """ONNX Runtime is missing, or cannot run the model."""


class AccuracyError(Error):
    """`max_error` cannot be met."""


class InternalError(Error):
    """A bug in onnxforge."""
